"""Bounds staleness, by making a worker that is too far ahead wait."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Staleness:
    """Over all workers' pushes so far: how many pushes of others came between a push and the same worker's last."""

    mean: float
    max: int
    limit: int


class StalenessLimiter:
    """Every push passes it first. It runs on worker 0.

    A worker that waits in a collective is *resting*. It holds nobody up, or those whom it waits for could never come.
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
        """All workers have the same weights."""
        with self._changed:
            self._last = [self._pushes] * len(self._last)

    def open_to_all(self) -> None:
        with self._changed:
            self._is_open_to_all = True
            self._changed.notify_all()

    def figures(self) -> tuple[float, int, int]:
        """The mean and the largest staleness, and the steps that have been pushed."""
        with self._changed:
            return self._total / max(1, self._pushes), self._max, self._steps

    def activity(self) -> int | None:
        """The pushes so far, or None if all workers rest."""
        with self._changed:
            return None if len(self._resting) == len(self._last) else self._pushes

    def _has_room(self, rank: int) -> bool:
        """Whether after this push the others can still pass within the limit, the stalest first."""
        others = sorted(last for each, last in enumerate(self._last) if each != rank and each not in self._resting)
        if not others or self._last[rank] <= others[0]:
            return True
        return all(self._pushes + 1 + turn - last <= self._limit for turn, last in enumerate(others))
