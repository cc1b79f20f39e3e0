"""Sharded, tensor and pipeline parallelism."""
