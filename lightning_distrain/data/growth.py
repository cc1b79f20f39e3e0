"""Divides a step's samples among the workers of a job that has grown. The global batch stays that of its founders."""

import heapq
from functools import lru_cache
from typing import NamedTuple

_FEWEST_SAMPLES = 2
"""A batch is not cut below this, as BatchNorm cannot train on one sample."""


class Dealing(NamedTuple):
    sizes: tuple[int, ...]
    owners: tuple[str, ...] | None
    """Each share's worker, or "" where survivors take it over. None if each share belongs to its founder's slot."""


def most_workers(founders_sizes: tuple[int, ...]) -> int:
    return sum(founders_sizes) // min(_FEWEST_SAMPLES, *founders_sizes)


@lru_cache(maxsize=16)
def deal(founders_sizes: tuple[int, ...], members: tuple[str, ...], slots: tuple[int, ...]) -> Dealing:
    """Return the shares for these workers. No batch grows, and the batches keep their founders' proportions."""
    if all(slot < len(founders_sizes) for slot in slots):
        return Dealing(founders_sizes, None)
    total, smallest = sum(founders_sizes), min(founders_sizes)
    owners = members[: most_workers(founders_sizes)]
    limits = [founders_sizes[slot] if slot < len(founders_sizes) else smallest for slot in slots[: len(owners)]]
    vacant = max(0, -(-(total - sum(limits)) // smallest))
    limits += [smallest] * vacant
    least = [min(_FEWEST_SAMPLES, limit) if _FEWEST_SAMPLES * len(limits) <= total else 1 for limit in limits]
    further = (
        (size / limit, share) for share, limit in enumerate(limits) for size in range(least[share] + 1, limit + 1)
    )
    for _, share in heapq.nsmallest(total - sum(least), list(further)):
        least[share] += 1
    return Dealing(tuple(least), owners + ("",) * vacant)
