"""One worker's modules and optimizers, and their saved state."""
