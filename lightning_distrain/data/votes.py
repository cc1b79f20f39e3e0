"""Finds out, step by step, whether any worker has another batch of a loader whose length is unknown."""

import math
import zlib
from typing import Any

from lightning_distrain.data.training_data import TrainingData


class Votes:
    """Holds the votes of one epoch. Every worker must ask the same questions."""

    def __init__(self, data: TrainingData) -> None:
        self._data = data
        self._store_key: str | None = None
        self._ends: dict[str, int] = {}
        """For each subject, the step for which no worker had a batch."""

    def ask(self, subject: str, step: int, has_batch: bool) -> bool:
        if not (goes_on := self._anyone_has(subject, step, has_batch)):
            self._ends[subject] = step
        return goes_on

    def recall(self, subject: str, step: int, _: bool) -> bool:
        """Return what ``ask`` returned for an earlier step. It needs no other worker."""
        return step < self._ends.get(subject, math.inf)

    def state(self) -> dict[str, Any]:
        return {"occasion": self._store_key, "ends": dict(self._ends)}

    def load(self, state: dict[str, Any]) -> None:
        self._store_key, self._ends = state["occasion"], dict(state["ends"])

    def _anyone_has(self, subject: str, step: int, has_batch: bool) -> bool:
        data, job = self._data, self._data.comm.job
        if not data.model.steps_alone:
            return any(data.comm.all_gather_object("the vote on the epoch's end", has_batch))
        if data.model.is_asynchronous:
            return has_batch
        self._store_key = self._store_key or data.keys.new("epoch")
        # A worker that has run out may have batches again once it stands in for a lost one.
        store_key = f"{self._store_key}{subject}/{zlib.crc32(repr(job.members).encode())}"
        seconds = data.config.timeouts.collective
        return job.retry_on_reconfigure(lambda: job.store.anyone_has(store_key, step, has_batch, seconds))
