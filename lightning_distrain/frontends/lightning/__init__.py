"""The strategies for Lightning's Trainer and Fabric."""
