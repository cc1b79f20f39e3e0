"""Average named tensors over the workers, in buckets."""
