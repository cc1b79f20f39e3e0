"""The registry of training state, and checkpoint files."""
