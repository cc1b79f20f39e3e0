"""Finds out, step by step, whether any worker has another batch of a loader whose length is unknown."""

import math
import zlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_distrain.engine.engine import Replica


class Votes:
    """For one epoch. Every worker must ask the same questions."""

    def __init__(self, replica: "Replica") -> None:
        self._replica = replica
        self._occasion: str | None = None
        self._ends: dict[str, int] = {}
        """For each subject, the step for which no worker had a batch."""

    def ask(self, subject: str, step: int, has_batch: bool) -> bool:
        if not (goes_on := self._anyone_has(subject, step, has_batch)):
            self._ends[subject] = step
        return goes_on

    def recall(self, subject: str, step: int, _: bool) -> bool:
        """Answer as ``ask`` did for a step that is over. It needs no other worker."""
        return step < self._ends.get(subject, math.inf)

    def state(self) -> dict[str, Any]:
        return {"occasion": self._occasion, "ends": dict(self._ends)}

    def load(self, state: dict[str, Any]) -> None:
        self._occasion, self._ends = state["occasion"], dict(state["ends"])

    def _anyone_has(self, subject: str, step: int, has_batch: bool) -> bool:
        replica, job = self._replica, self._replica.courier.job
        if not replica.steps_alone:
            return any(replica.courier.share("the vote on the epoch's end", has_batch))
        if replica.servers is not None:
            return has_batch
        self._occasion = self._occasion or replica.occasion("epoch")
        # A worker that has run out may have batches again once it stands in for a lost one.
        occasion = f"{self._occasion}{subject}/{zlib.crc32(repr(job.members).encode())}"
        seconds = replica.config.timeouts.collective
        return job.persist(lambda: job.noticeboard.anyone_has(occasion, step, has_batch, seconds))
