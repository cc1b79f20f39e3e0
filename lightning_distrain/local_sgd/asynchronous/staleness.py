"""Bounds staleness, by making a worker that is too far ahead wait."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Staleness:
    """Statistics of how many pushes by other workers came between two pushes of the same worker."""

    mean: float
    max: int
    limit: int


class StalenessLimiter:
    """Admits each push, and delays one that would make another worker too stale. It runs on worker 0.

    A worker that waits in a collective is *resting*. It delays nobody, or the others could never join it there.
    """

    def __init__(self, workers: int, limit: int) -> None:
        self._limit = limit
        self._pushes = self._total = self._max = self._steps = 0
        self._last = [0] * workers
        """For each worker, the count of pushes when it last got fresh weights."""
        self._resting: set[int] = set()
        self._is_open_to_all = False
        self._changed = threading.Condition()

    def admit(self, rank: int, steps: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_open_to_all or self._has_room(rank))
            staleness = self._pushes - self._last[rank]
            self._total, self._max = self._total + staleness, max(self._max, staleness)
            self._pushes, self._steps = self._pushes + 1, self._steps + steps
            self._last[rank] = self._pushes
            self._changed.notify_all()

    def rest(self, rank: int, is_resting: bool) -> None:
        with self._changed:
            self._resting = self._resting | {rank} if is_resting else self._resting - {rank}
            self._changed.notify_all()

    def level(self) -> None:
        """Record that all workers have the same weights, so that none is stale."""
        with self._changed:
            self._last = [self._pushes] * len(self._last)

    def open_to_all(self) -> None:
        with self._changed:
            self._is_open_to_all = True
            self._changed.notify_all()

    def figures(self) -> tuple[float, int, int]:
        """Return the mean and the largest staleness, and the number of steps that have been pushed."""
        with self._changed:
            return self._total / max(1, self._pushes), self._max, self._steps

    def activity(self) -> int | None:
        """Return the number of pushes so far, or None if all workers are resting."""
        with self._changed:
            return None if len(self._resting) == len(self._last) else self._pushes

    def _has_room(self, rank: int) -> bool:
        """Return whether, after this worker's push, the others could still push within the limit, stalest first."""
        others = sorted(last for each, last in enumerate(self._last) if each != rank and each not in self._resting)
        if not others or self._last[rank] <= others[0]:
            return True
        return all(self._pushes + 1 + turn - last <= self._limit for turn, last in enumerate(others))
