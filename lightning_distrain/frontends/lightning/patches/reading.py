"""Makes an evaluation or prediction loop read through our readers, on each worker's own random numbers."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.batch import Pass
from lightning_distrain.data.lost_shares import LostShares
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.shares import Shares
from lightning_distrain.frontends.lightning.patches.loaders import LoaderSetup
from lightning_distrain.frontends.lightning.patches.names import patch
from lightning_distrain.rng.worker_random import WorkerRandom, advance, derive, seed_from_state


class Reading:
    def __init__(
        self,
        trainer: Any,
        loop: Any,
        comm: Communicator,
        prepare: Callable[[Any, Shares], Any],
        undo: ExitStack,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """``prepare`` returns this worker's share of a loader. ``on_start`` is called before each pass's hooks."""
        self._trainer, self._loop, self._job, self._on_start = trainer, loop, comm.job, on_start
        self._random, self._seed, self._steps = WorkerRandom(comm), 0, itertools.count()
        self._setup = LoaderSetup(trainer, loop, comm, self._random, prepare, undo)
        self._passes: list[_Pass] = []
        # No hook can replace the loaders that Lightning measures, nor those that it iterates.
        patch(undo, loop, "setup_data", self._setup.run)
        patch(undo, loop, "reset", self._reset)

    def step(self) -> AbstractContextManager[object]:
        """Return the context in which to run the next batch."""
        return self._random.block(self._seed, "step", next(self._steps))

    def lost_shares(self, may_read: Callable[[Reader], bool]) -> list[LostShares]:
        """Return each loader's lost shares in this pass. ``may_read`` says whether they may be taken over."""
        if self._job.members is None or self._job.is_detached:
            return []
        limits = [int(each) if math.isfinite(each) else None for each in self._loop.max_batches]
        return [each.lost_shares(limit, may_read) for each, limit in zip(self._passes, limits, strict=True)]

    def _reset(self, original: Callable[[], None]) -> None:
        readers, combined = self._setup.readers, self._loop._combined_loader
        self._seed, self._steps = seed_from_state(), itertools.count()
        unfetched = [each.shards for each in readers if each.shards is not None]
        self._passes = [
            _Pass(each, Pass(derive(self._seed, index), self._trainer.current_epoch), unfetched)
            for index, each in enumerate(readers)
        ]
        if self._random.is_on:
            advance()
        # The loop's iterator keeps these, and hooks go on seeing the loaders themselves.
        loaders, combined.flattened = combined.flattened, list(self._passes)
        try:
            original()
        finally:
            combined.flattened = loaders
        self._on_start()


class _Pass:
    """One pass over a loader, which Lightning iterates instead of that loader."""

    def __init__(self, reader: Reader, current: Pass, unfetched: list[ShardSampler]) -> None:
        """Set up the pass. The first to run fetches all ``unfetched`` orders, while the workers are still together."""
        self._reader, self._pass, self._unfetched = reader, current, unfetched
        self.sampler = getattr(reader.loader, "sampler", None)
        self.batch_sampler = getattr(reader.loader, "batch_sampler", None)
        if reader.stream is not None:
            reader.stream.compare(current)  # Now, because the workers reach a later loader at different times.

    def lost_shares(self, limit: int | None, may_read: Callable[[Reader], bool]) -> LostShares:
        return LostShares(self._reader, OtherShares(self._reader, lambda: self._pass), limit, may_read(self._reader))

    def __len__(self) -> int:
        if (length := self._reader.length()) is None:
            raise TypeError("The loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        while self._unfetched:
            self._unfetched.pop().fetch_order()
        return (batch.data for batch in self._reader.open(self._pass))
