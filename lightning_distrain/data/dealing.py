"""Decides which of one step's samples each worker gets."""

from enum import Enum, auto
from functools import lru_cache


class Tail(Enum):
    """How to divide an epoch's last step among the workers if it has too few samples."""

    EVEN = auto()
    """Deal the samples in turn, as in any other step. A worker may get one sample, or none."""
    PAIRS = auto()
    """Deal to fewer workers, so that none gets a single sample, as far as the batch sizes allow.

    If every worker has exactly one, nothing changes: stock DDP does the same, and scripts may rely on equal batches.
    """
    PAIRS_ALWAYS = auto()
    """Like ``PAIRS``, but in every case, even if a batch then has three samples instead of two. BatchNorm needs it."""
    FILLED = auto()
    """Repeat samples until every worker has some. This is for a step that also has batches of other loaders."""


@lru_cache(maxsize=64)
def places(count: int, sizes: tuple[int, ...], rank: int, tail: Tail = Tail.EVEN) -> tuple[int, ...]:
    """Return the places of worker ``rank``'s samples among the step's ``count``, for workers of these batch sizes."""
    owners = _in_turn(sizes)[:count]
    counts = [0] * len(sizes)
    for owner in owners:
        counts[owner] += 1
    is_lacking = any(own < min(2, size) for own, size in zip(counts, sizes, strict=True))
    if is_lacking and count and tail is Tail.FILLED:
        # If all workers have the whole batch, the mean over them is exactly its loss.
        lengths = [count if count <= min(sizes) else min(size, max(2, -(-count // len(sizes)))) for size in sizes]
        start = sum(lengths[:rank])
        return tuple((start + offset) % count for offset in range(lengths[rank]))
    if is_lacking and (tail is Tail.PAIRS_ALWAYS or (tail is Tail.PAIRS and len(set(counts)) > 1)):
        _pair_up(counts, sizes, may_exceed=tail is Tail.PAIRS_ALWAYS)
        owners = _in_turn(tuple(counts))
    return tuple(place for place, owner in enumerate(owners) if owner == rank)


def _in_turn(counts: tuple[int, ...]) -> list[int]:
    """Return the owner of each place, when workers take one sample each until they have their counts."""
    return [rank for turn in range(max(counts)) for rank, count in enumerate(counts) if turn < count]


def _pair_up(counts: list[int], sizes: tuple[int, ...], may_exceed: bool) -> None:
    singles = [rank for rank, count in enumerate(counts) if count == 1 < sizes[rank]]
    while len(singles) > 1:
        counts[singles.pop()], counts[singles.pop(0)] = 0, 2
    givers = [rank for rank, count in enumerate(counts) if count > 2]
    takers = [rank for rank, count in enumerate(counts) if count == 2 and (may_exceed or sizes[rank] > 2)]
    if singles and givers:
        counts[givers[-1]] -= 1
        counts[singles[0]] = 2
    elif singles and takers:
        counts[max(takers, key=sizes.__getitem__)] += 1
        counts[singles[0]] = 0
