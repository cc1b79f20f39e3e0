"""The adapters for Trainer and Fabric."""
