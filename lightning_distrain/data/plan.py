"""The global batch that a run began with, which it keeps when it resumes on another number of workers."""

from dataclasses import replace
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.loader import batch_size_of_loader, distributed_sampler_of, is_indexed, length_of
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.shares import Shares


class Plan:
    """Keeps the global batch on fewer workers for any loader that we split, and on more for an indexed one."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._founders = comm, Shares.of_founders(comm)
        self.workers = self._founders.count
        """The number of workers that the run began with."""
        self._batches: dict[int | None, int] = {}
        """The number of items in a step of each indexed loader, by the length of its data set."""
        self._other_sizes: set[int | None] = set()
        """The batch sizes of the other loaders that we split."""
        self._accumulation = 1

    def note_training(self, readers: list[Reader]) -> None:
        for reader in readers:
            if reader.shards is not None:
                self._batches[length_of(reader.loader.dataset)] = reader.shards.items_per_step
            elif not reader.is_split_by_user:
                self._other_sizes.add(batch_size_of_loader(reader.loader))

    def global_batch(self, loader: Any) -> int | None:
        """Return the items that a step of an indexed loader must have, or None if the batch sizes decide that."""
        size = self._batches.get(length_of(getattr(loader, "dataset", None)))
        return None if self.workers == self._founders.count else size

    def shares_for(self, loader: Any) -> Shares:
        """Return the shares to split the loader into. The saved number is dropped if its batch size has changed."""
        is_other = not is_indexed(loader) or distributed_sampler_of(loader) is not None
        is_kept = is_other and batch_size_of_loader(loader) in self._other_sizes
        return replace(self._founders, count=max(self.workers, self._founders.count)) if is_kept else self._founders

    def state(self) -> dict[str, Any]:
        batches, sizes = list(self._batches.items()), list(self._other_sizes)
        return {"workers": self.workers, "batches": batches, "sizes": sizes, "accumulation": self._accumulation}

    def agree_on(self, saved: dict[str, Any] | None, accumulation: int) -> None:
        """Follow the ``state`` in worker 0's checkpoint, unless the user has changed the accumulation since.

        Every worker must call it.
        """
        saved, count = self._comm.all_gather_object("the plan of the run", saved)[0], self._founders.count
        self._accumulation = accumulation
        if not saved or not (saved["batches"] or saved["sizes"]) or saved["accumulation"] != accumulation:
            return
        if saved["workers"] > count or (not saved["sizes"] and all(size >= count for _, size in saved["batches"])):
            self.workers, self._batches = saved["workers"], dict(saved["batches"])
            self._other_sizes = set(saved["sizes"])
