"""What training does when workers stop, are lost or join."""
