"""Averages named tensors over the workers, in buckets."""
