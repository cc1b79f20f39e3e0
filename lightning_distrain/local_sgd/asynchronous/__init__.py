"""Local steps without common steps, through servers that the workers share out."""
