"""The global batch that a run began with, which it keeps when it resumes on another number of workers."""

from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.training.data.reader import Reader
from lightning_distrain.training.data.shares import Shares
from lightning_distrain.training.loader import length_of


class Plan:
    """It covers indexed loaders that we share out. Each is known by the length of its data set."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self._founders = courier, Shares.of_founders(courier).count
        self.workers = self._founders
        """The number of workers that the run's learning rate is scaled for."""
        self._batches: dict[int | None, int] = {}

    def note_training(self, readers: list[Reader]) -> None:
        if len(readers) == 1 and readers[0].shards is not None:
            self._batches[length_of(readers[0].loader.dataset)] = readers[0].shards.items_per_step

    def global_batch(self, loader: Any) -> int | None:
        """Return the items that a step must have, or None if the workers' batch sizes decide that."""
        return (
            None if self.workers == self._founders else self._batches.get(length_of(getattr(loader, "dataset", None)))
        )

    def state(self) -> dict[str, Any]:
        return {"workers": self.workers, "batches": list(self._batches.items())}

    def agree_on(self, saved: dict[str, Any] | None) -> None:
        """Follow the ``state`` in worker 0's checkpoint, if there is one. Every worker must call it."""
        saved = self._courier.share("the plan of the run", saved)[0]
        if saved and saved["batches"] and all(size >= self._founders for _, size in saved["batches"]):
            self.workers, self._batches = saved["workers"], dict(saved["batches"])
