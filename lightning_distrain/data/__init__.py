"""Samplers, streams and epochs, and the record of who has read what."""
