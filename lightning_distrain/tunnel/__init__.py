"""Carries all connections between hosts through one encrypted port. Nothing here imports torch."""
