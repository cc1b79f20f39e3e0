"""What a setting costs in quality, as the further steps that it needs to reach the same loss.

The figures are fitted to the text job in docs/benchmarks.md. A setting that keeps the share k of DDP's gain over one
worker is worth n ** k of its n workers, and so needs n ** (1 - k) times the steps.
"""

_KEPT_BY_BITS = {2: 0.99, 1: 0.83}


def steps_needed(replicas: int, period: int, bits: int | None) -> float:
    """Return the steps as a multiple of DDP's. It is never below 1, so that no job leaves the exact result to gain."""
    for_bits = replicas ** (1 - _KEPT_BY_BITS.get(bits or 0, 1.0))
    if period == 1:
        return for_bits
    return max(1.0, 0.42 * replicas**0.41 * (period / 10) ** 0.24) * (for_bits if bits == 1 else 1.0)
