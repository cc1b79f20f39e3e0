"""Feeds the Trainer's training loop from an ``Epoch``, and keeps that epoch's place for checkpoints."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils._pytree import tree_unflatten

from lightning_distrain.data.dynamic_epoch import DynamicEpoch, new_batch_queue
from lightning_distrain.data.epoch import Epoch
from lightning_distrain.data.loader import batch_size_of_loader, has_exact_length, length_of, resized, shards_of
from lightning_distrain.data.reader import shared_out
from lightning_distrain.data.shares import Shares
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends.lightning.patches.loaders import LoaderSetup, wants_sharding
from lightning_distrain.frontends.lightning.patches.rejoin import Rejoin


class TrainingFeed:
    """The iterable that replaces the combined loader in Lightning's fetcher."""

    def __init__(self, trainer: Any, engine: Engine, rejoin: Rejoin | None, undo: ExitStack) -> None:
        self._trainer, self._engine, self._rejoin = trainer, engine, rejoin
        self._epoch: Epoch | None = None
        self._loaded: list[dict[str, Any]] | None = None
        self._reenters = False
        self._seed: int | None = None
        self._until_epoch_ends = ExitStack()
        resize = partial(resized, batch_size=engine.config.batch_size_per_worker)
        self._setup = LoaderSetup(
            trainer, trainer.fit_loop, engine.comm, engine.data.random, self._prepare, undo, resize, engine.data.plan
        )
        self._readers = self._setup.readers
        engine.data.drop_window = self._drop_window

    def set_up(self, setup_data: Callable[[], None]) -> None:
        self._setup.run(setup_data)
        self._engine.data.readers.update(enumerate(self._readers))

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        epoch, fetcher = self._epoch, self._trainer.fit_loop._data_fetcher
        assert epoch is not None
        loop = self._trainer.fit_loop
        self._engine.observer.note_work()
        while epoch.is_catching_up or (epoch.position < loop.max_batches and epoch.has_more()):
            batch = self.draw()
            fetcher.done = epoch.position >= loop.max_batches or not epoch.has_more(lookahead=True)
            if fetcher.done and epoch.position < loop.max_batches < math.inf:
                self._end_early(epoch.position)
            if self._rejoin is not None:
                self._rejoin.before_hooks()
            yield batch, epoch.position - 1, 0

    @property
    def epoch(self) -> Epoch | None:
        return self._epoch

    def draw(self) -> Any:
        """Return the next batch, which is this worker's own or a lost worker's. Workers may join here."""
        assert self._epoch is not None
        if self._rejoin is not None:
            self._rejoin.before_draw(self._epoch)
        self._engine.observer.note_work()
        batch = self._epoch.draw()
        # Even a single loader may be in a list or a dictionary.
        return (
            tree_unflatten([batch], self._trainer.fit_loop._combined_loader._spec) if len(self._readers) == 1 else batch
        )

    def end_epoch(self) -> None:
        self.close_epoch()
        if isinstance(self._epoch, DynamicEpoch):
            self._engine.replica.swap_in_averaged()  # All wait here anyway, and their own weights are stale.

    def close_epoch(self) -> None:
        self._until_epoch_ends.close()
        if self._epoch is not None:
            self._epoch.close()

    def reset(self) -> None:
        """End the epoch and reset the loaders. Lightning's fetcher calls this at teardown."""
        self.close_epoch()
        self._trainer.fit_loop._combined_loader.reset()

    def state(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded[self._engine.comm.rank % len(self._loaded)]
        combined = self._trainer.fit_loop._combined_loader
        shards = [shards_of(loader) for loader in combined.flattened] if combined is not None else []
        return {
            "place": None if self._epoch is None else self._epoch.state(),
            "seeds": [None if each is None else each.seed for each in shards],
        }

    def place(self, is_for_joiner: bool) -> dict[str, Any]:
        """Return a ``state`` from which any worker can go on. It needs no other worker."""
        if self._loaded is not None or self._epoch is None:
            return self.state()
        own: dict[str, Any] = {"place": self._epoch.place(is_for_joiner)}
        if is_for_joiner:
            own["lengths"] = self._trainer.fit_loop.max_batches, self._trainer.val_check_batch
        return self.state() | own

    def load(self, states: list[dict[str, Any]], reenters: bool) -> None:
        """Keep the workers' ``states`` for the next epoch to start. ``reenters`` says that they are from that epoch."""
        self._loaded, self._reenters = states, reenters

    def _end_early(self, steps: int) -> None:
        """Move the end-of-epoch validation to batch ``steps``, because the loader is shorter than its length said."""
        trainer = self._trainer
        if trainer.val_check_batch == trainer.fit_loop.max_batches:
            self._until_epoch_ends.callback(setattr, trainer, "val_check_batch", trainer.val_check_batch)
            trainer.val_check_batch = steps

    def _drop_window(self, first_step: int) -> bool:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization or first_step % trainer.accumulate_grad_batches:
            return False
        for group in self._engine.replica.groups:
            group.close_window(applied=False)
        return True

    def _prepare(self, loader: Any, shares: Shares) -> Any:
        self._engine.data.loader_batch_sizes.append(batch_size_of_loader(loader))
        engine = self._engine
        is_whole = engine.replica.is_asynchronous
        return shared_out(
            loader,
            engine.comm,
            shares,
            wants_sharding(self._trainer),
            seed=self._seed,
            whole=is_whole,
            global_batch=engine.data.plan.global_batch(loader),
        )

    def _combine(self, iterables: list[Iterable[Any]]) -> Iterator[Any]:
        """Combine other iterables in the structure and the mode of the user's ``CombinedLoader``."""
        combined = copy.copy(self._trainer.fit_loop._combined_loader)
        combined.flattened = iterables
        iter(combined)
        # Not `for ... in combined`, which would start its loaders a second time.
        return (batch for batch, _, _ in iter(combined.__next__, None))

    def _new_epoch(self, loop: Any) -> Epoch:
        engine, combined, number = self._engine, loop._combined_loader, self._trainer.current_epoch
        loaders, is_finite = combined.flattened, math.isfinite(loop.max_batches)
        if not engine.replica.is_asynchronous:
            exact = all(map(has_exact_length, loaders)) and is_finite
            combine = self._combine if len(loaders) > 1 else None
            return Epoch(engine.data, list(self._readers), number, loop.max_batches if exact else None, combine)
        if len(loaders) > 1 or shards_of(loaders[0]) is None or length_of(loaders[0]) is None:
            raise ConfigurationError(
                "sync_strategy=asynchronous deals the batches out itself, so Trainer needs one training DataLoader "
                "with a length, over an indexed data set, and without a DistributedSampler. For a stream, use Fabric.",
                on_all_workers=True,
            )
        queue = new_batch_queue(engine.data, "tickets", self._trainer.accumulate_grad_batches)
        return DynamicEpoch(engine.data, self._readers[0], number, queue, loop.max_batches)

    def start_epoch(self, fetcher: Any) -> Epoch:
        loop = self._trainer.fit_loop
        loaders, progress = loop._combined_loader.flattened, loop.epoch_loop.batch_progress
        self._epoch = self._new_epoch(loop)
        if self._loaded is not None:
            self._resume(self._epoch, self._loaded, loaders)
            self._loaded = None
        elif progress.current.ready:
            self._epoch.skip(progress.current.ready)

        fetcher.prefetch_batches = 0
        fetcher.setup(self)
        iter(fetcher)
        return self._epoch

    def _resume(self, epoch: Epoch, states: list[dict[str, Any]], loaders: list[Any]) -> None:
        for loader, seed in zip(loaders, states[0]["seeds"], strict=False):
            if seed is not None and (shards := shards_of(loader)) is not None:
                # Also for the loaders of later epochs, if they are reloaded.
                shards.seed = self._seed = seed
        places = [state["place"] for state in states]
        if None in places:
            return
        if not self._reenters:
            epoch.follow(places)
            return
        epoch.resume(places)
        loop = self._trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        progress.is_last_batch &= not epoch.has_gone_back
        if "lengths" in states[0]:
            loop.max_batches, self._trainer.val_check_batch = states[0]["lengths"]
            if not epoch.is_catching_up:
                return
        elif not epoch.is_catching_up:
            # On another number of workers the same place in the epoch has another index.
            epoch.move_to(min(epoch.position, loop.max_batches - (not progress.is_last_batch)))
        # A step that still has lost workers' batches to run is entered again.
        is_begun = epoch.is_catching_up and progress.current.ready == epoch.position
        repeated = progress.current.ready - epoch.position if epoch.has_gone_back else is_begun
        for counter in ("ready", "started", "processed", "completed"):
            setattr(progress.total, counter, getattr(progress.total, counter) - repeated)
            setattr(progress.current, counter, epoch.position - epoch.is_catching_up)
        progress.is_last_batch &= not epoch.is_catching_up
