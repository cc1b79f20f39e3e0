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
        self._store_key: str | None = None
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
        return {"occasion": self._store_key, "ends": dict(self._ends)}

    def load(self, state: dict[str, Any]) -> None:
        self._store_key, self._ends = state["occasion"], dict(state["ends"])

    def _anyone_has(self, subject: str, step: int, has_batch: bool) -> bool:
        replica, job = self._replica, self._replica.comm.job
        if not replica.steps_alone:
            return any(replica.comm.all_gather_object("the vote on the epoch's end", has_batch))
        if replica.servers is not None:
            return has_batch
        self._store_key = self._store_key or replica.store_key("epoch")
        # A worker that has run out may have batches again once it stands in for a lost one.
        store_key = f"{self._store_key}{subject}/{zlib.crc32(repr(job.members).encode())}"
        seconds = replica.config.timeouts.collective
        return job.retry_on_reconfigure(lambda: job.store.anyone_has(store_key, step, has_batch, seconds))
