"""Side-by-side measurements. Run ``python -m benchmarks --help``."""
