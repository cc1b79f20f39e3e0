"""Feeds the Trainer's training loop from an ``Epoch``, and keeps that epoch's place for checkpoints."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from lightning_distrain.strategies.internals.loaders import adapt_setup, wants_sharding
from lightning_distrain.strategies.internals.names import patch
from lightning_distrain.training.epoch import Epoch, has_exact_length
from lightning_distrain.training.loader import batch_size_of_loader, resized, sharded, shards_of
from lightning_distrain.training.replica import Replica


class _Batches:
    """The batches of Lightning's ``CombinedLoader``, without its indices."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        iter(self._combined)
        # Bound now: the combined loader keeps only its latest iterator, and its `__iter__` starts afresh.
        return (batch for batch, _, _ in iter(self._combined.__next__, None))


class TrainingFeed:
    """Takes the combined loader's place in Lightning's fetcher."""

    def __init__(self, trainer: Any, replica: Replica, undo: ExitStack) -> None:
        self._trainer, self._replica = trainer, replica
        self._epoch: Epoch | None = None
        self._number = 0
        self._finished = False
        self._to_resume: list[dict[str, Any]] | None = None
        self._seeds_to_resume: list[int | None] = []
        adapt_setup(trainer, trainer.fit_loop, replica.courier, self._prepare, undo)
        patch(undo, trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch)
        # Lightning would give every worker the state of worker 0's loader.
        patch(undo, trainer.fit_loop, "_load_combined_loader_states", lambda _: None)

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        epoch, fetcher = self._epoch, self._trainer.fit_loop._data_fetcher
        assert epoch is not None
        limit = self._trainer.fit_loop.max_batches
        while epoch.position < limit and epoch.has_more():
            batch = epoch.draw()
            fetcher.done = self._finished = epoch.position >= limit or not epoch.has_more(lookahead=True)
            yield batch, epoch.position - 1, 0

    def end_epoch(self) -> None:
        """What is logged from here on is not about a batch, stand-in or not."""
        if self._epoch is not None:
            self._replica.weights.note_epoch_end(self._epoch)

    def reset(self) -> None:
        """Lightning's fetcher calls it at teardown."""
        if self._epoch is not None:
            self._epoch.close()
        self._trainer.fit_loop._combined_loader.reset()

    def state(self) -> dict[str, Any]:
        combined = self._trainer.fit_loop._combined_loader
        shards = [shards_of(loader) for loader in combined.flattened] if combined is not None else []
        place = None if self._epoch is None or self._finished else self._epoch.state()
        seeds = [None if each is None else each.seed for each in shards]
        return {"epoch": self._number, "place": place, "seeds": seeds}

    def load(self, states: list[dict[str, Any]]) -> None:
        """Lightning's loops have been restored by now."""
        self._seeds_to_resume = states[0]["seeds"]
        places = [state["place"] for state in states]
        if None in places or not places[0]["position"]:
            return
        self._to_resume, loop = places, self._trainer.fit_loop
        # A run that `max_steps` ended in mid-epoch has counted that epoch as over.
        for progress in (loop.epoch_progress.current, loop.epoch_progress.total):
            progress.ready = progress.started = states[0]["epoch"] + 1
            progress.processed = progress.completed = states[0]["epoch"]
        loop.restarting = True

    def _prepare(self, loader: Any) -> Any:
        loader = resized(loader, self._replica.config.batch_size_per_worker)
        self._replica.loader_batch_sizes.append(batch_size_of_loader(loader))
        return sharded(loader, self._replica.courier) if wants_sharding(self._trainer) else loader

    def _start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        loop = self._trainer.fit_loop
        combined, progress = loop._combined_loader, loop.epoch_loop.batch_progress
        loaders = combined.flattened
        for loader, seed in zip(loaders, self._seeds_to_resume, strict=False):
            if seed is not None and (shards := shards_of(loader)) is not None:
                shards.seed = seed
        exact = all(map(has_exact_length, loaders)) and math.isfinite(loop.max_batches)
        if self._epoch is not None:
            self._epoch.close()
        self._epoch = Epoch(self._replica, _Batches(combined), loaders, loop.max_batches if exact else None)
        self._number, self._finished = self._trainer.current_epoch, False

        places, self._to_resume = self._to_resume, None
        if places is not None:
            self._epoch.resume(places)
            self._move_progress(progress, min(self._epoch.position, loop.max_batches - 1))
        elif progress.current.ready:
            self._finished = progress.is_last_batch or progress.current.ready >= loop.max_batches
            self._epoch.skip(progress.current.ready)

        fetcher.prefetch_batches = 0
        fetcher.setup(self)
        iter(fetcher)
        original(fetcher)

    def _move_progress(self, progress: Any, position: int) -> None:
        """On another number of workers the same place in the epoch has another index."""
        assert self._epoch is not None
        self._epoch.move_to(position)
        for counter in ("ready", "started", "processed", "completed"):
            setattr(progress.current, counter, position)
