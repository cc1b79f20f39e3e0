"""Lets the validation, test and prediction loops run on shards of unequal length, so that each sample counts once."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from lightning_distrain.averaging import consistency
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.batch import Pass
from lightning_distrain.data.loader import altered, is_indexed
from lightning_distrain.data.lost_shares import LostShares
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader, shared_out
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.shares import Shares
from lightning_distrain.errors import CommunicationError
from lightning_distrain.frontends.lightning.collectives import Collectives
from lightning_distrain.frontends.lightning.patches.loaders import adapt_setup, wants_sharding
from lightning_distrain.frontends.lightning.patches.logged import LoggedValues
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.frontends.lightning.patches.validation_stop import ValidationStop
from lightning_distrain.model_parallel.splitting import parts_of
from lightning_distrain.replica.split_replica import share_parts
from lightning_distrain.rng.worker_random import WorkerRandom, advance, derive, seed_from_state


def adapt(trainer: Any, comm: Communicator, collectives: Collectives, predict_by_batch: bool, undo: ExitStack) -> None:
    if trainer.state.fn == "predict":
        _adapt_prediction(trainer, comm, predict_by_batch, undo)
        return
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    _Evaluation(trainer, loops[trainer.state.fn.value], comm, collectives, undo)


def share_model(comm: Communicator, module: nn.Module) -> None:
    """Give every worker the weights of worker 0. A lazy module is skipped: it has none until its first batch."""
    if comm.mesh is not None and (parts := parts_of(module)) is not None:
        share_parts(comm, parts)
    elif not any(map(nn.parameter.is_lazy, module.parameters())):
        consistency.check_same_model(comm, module)
        consistency.broadcast_module(comm, module)


class _Evaluation:
    """Adapts a validation or test loop to workers that have different numbers of batches.

    After each loader, a worker answers the others' collectives until all finish. Survivors then evaluate lost shares.
    """

    def __init__(self, trainer: Any, loop: Any, comm: Communicator, collectives: Collectives, undo: ExitStack) -> None:
        self._trainer, self._loop, self._comm = trainer, loop, comm
        self._run_step = loop._evaluation_step
        self._logged = LoggedValues(trainer, loop._results, comm, collectives, undo)
        self._store_outputs = loop._store_dataloader_outputs
        self._finished_loaders = 0
        self._had_batches = False
        self._lost_shares = _adapt_reading(
            trainer,
            loop,
            comm,
            lambda loader, shares: shared_out(loader, comm, shares, wants_sharding(trainer)),
            undo,
        )
        patch(undo, loop, "on_run_start", self._start)
        patch(undo, loop, "_evaluation_step", self._step)
        patch(undo, loop, "on_run_end", self._end)
        # Lightning calls it when the loader changes, which a worker with an empty shard never sees.
        patch(undo, loop, "_store_dataloader_outputs", lambda _: None)

    def _start(self, original: Callable[[], None]) -> None:
        self._finished_loaders, self._had_batches, self._batches_run = 0, False, 0
        fit = self._trainer.strategy._fit
        self._stop: ValidationStop | None = fit.validation_stop if self._trainer.state.fn == "fit" else None
        # Batches that combine several loaders cannot be made for another share.
        self._lost = [] if self._trainer.sanity_checking else self._lost_shares(lambda _: self._loop._is_sequential)
        original()

    def _step(self, original: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        self._finish_loaders(dataloader_idx)
        # Not before the first batch, so that the user's hooks have some results.
        if (
            self._stop is not None
            and self._batches_run
            and not self._trainer.sanity_checking
            and self._stop.is_wanted()
        ):
            self._stop.meet(is_done=False)
        if self._stop is not None and self._stop.is_cut_short:
            raise StopIteration
        self._had_batches, self._batches_run = True, self._batches_run + 1
        original(batch, batch_idx, dataloader_idx, *rest)

    def _end(self, original: Callable[[], Any]) -> Any:
        self._finish_loaders(self._loader_count())
        return original()

    def _loader_count(self) -> int:
        return int(self._loop.num_dataloaders) if self._loop._is_sequential else 1

    def _finish_loaders(self, count: int) -> None:
        for index in range(self._finished_loaders, count):
            self._wait_for_others()
            self._complete(index, self._had_batches)
            self._finished_loaders, self._had_batches = index + 1, False
        # When a worker is lost in a later loader, its metrics and outputs of the earlier ones are lost too.
        while count == self._loader_count() and (due := list(filter(self._has_lost_shares, range(count)))):
            self._complete(due[0], had_batches=True)
            self._loop._logged_outputs[due[0]] = self._loop._logged_outputs.pop()
            self._loop._results.dataloader_idx = count - 1 if count > 1 else None

    def _complete(self, index: int, had_batches: bool) -> None:
        while True:
            is_redone = self._has_lost_shares(index)
            self._take_over(index)
            self._loop._results.dataloader_idx = index if self._loader_count() > 1 else None
            if is_redone:
                self._logged.unsettle()
            self._logged.settle(had_batches or self._had_batches)
            if not self._has_lost_shares(index):
                break
        self._store_outputs()

    def _wait_for_others(self) -> None:
        if self._stop is None:
            self._comm.idle_until_all_are()
        else:
            self._stop.meet(is_done=True)

    def _has_lost_shares(self, index: int) -> bool:
        return bool(self._lost) and self._lost[index].are_due and not (self._stop and self._stop.is_cut_short)

    def _take_over(self, index: int) -> None:
        while self._has_lost_shares(index):
            if shares := self._lost[index].unreadable():
                if self._stop is None:
                    raise _incomplete(shares)
                self._stop.give_up(shares)
                return
            for number, batch in enumerate(self._lost[index].take(), self._batches_run):
                self._had_batches = True
                self._run_step(batch, number, index, None)
            self._wait_for_others()


def _adapt_prediction(trainer: Any, comm: Communicator, by_batch: bool, undo: ExitStack) -> None:
    recorder = module_beside(trainer, "overrides.distributed")._IndexBatchSamplerWrapper

    def prepare(loader: Any, shares: Shares) -> Any:
        """Return this worker's share, keeping outermost Lightning's wrapper that records indices for writers."""
        if not wants_sharding(trainer) or not is_indexed(loader):
            return loader
        share = partial(shared_out, comm=comm, shares=shares, shard=True, by_batch=by_batch)
        if not isinstance(loader.batch_sampler, recorder):
            return share(loader)
        loader = share(altered(loader, batch_sampler=loader.batch_sampler._batch_sampler))
        return altered(loader, batch_sampler=recorder(loader.batch_sampler))

    def can_take_over(reader: Reader) -> bool:
        """Return whether a lost share can be redone: not for a notebook's ordered results, nor without its indices."""
        return not by_batch and (reader.shards is not None or reader.stream is not None)

    def end(original: Callable[[], Any]) -> Any:
        comm.idle_until_all_are()
        all_lost = lost_shares(can_take_over)
        while due := [(index, lost) for index, lost in enumerate(all_lost) if lost.are_due]:
            index, lost = due[0]
            if shares := lost.unreadable():
                raise _incomplete(shares)
            seen = getattr(
                getattr(loop._combined_loader.flattened[index], "batch_sampler", None), "seen_batch_indices", []
            )
            batches, first = lost.take(), len(seen)
            seen.extend(lost.indices)
            for number, batch in enumerate(batches, first):
                loop._predict_step(batch, number, index, None)
            comm.idle_until_all_are()
        return original()

    loop = trainer.predict_loop
    lost_shares = _adapt_reading(trainer, loop, comm, prepare, undo)
    patch(undo, loop, "on_run_end", end)


def _incomplete(shares: list[int]) -> CommunicationError:
    return CommunicationError(
        f"The results of lost worker(s) {shares} are gone, and no other worker can read their data. Run it again.",
        on_all_workers=True,
    )


def _adapt_reading(
    trainer: Any, loop: Any, comm: Communicator, prepare: Callable[[Any, Shares], Any], undo: ExitStack
) -> Callable[[Callable[[Reader], bool]], list[LostShares]]:
    """Make the loop read through our readers, and load and run each batch on the worker's own random numbers.

    Return a function that lists each loader's ``LostShares`` in this pass, given a test of which may be taken over.
    """
    passes: list[_Pass] = []
    random = WorkerRandom(comm)
    readers = adapt_setup(trainer, loop, comm, random, prepare, undo)
    seed, steps = 0, itertools.count()

    def reset(original: Callable[[], None]) -> None:
        nonlocal seed, steps
        seed, steps, combined = seed_from_state(), itertools.count(), loop._combined_loader
        unfetched = [each.shards for each in readers if each.shards is not None]
        passes[:] = [
            _Pass(each, Pass(derive(seed, index), trainer.current_epoch), unfetched)
            for index, each in enumerate(readers)
        ]
        if random.is_on:
            advance()
        # The loop's iterator keeps these, and hooks go on seeing the loaders themselves.
        loaders, combined.flattened = combined.flattened, list(passes)
        try:
            original()
        finally:
            combined.flattened = loaders

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with random.block(seed, "step", next(steps)):
            return original(*args, **kwargs)

    patch(undo, loop, "reset", reset)
    for name in ("validation_step", "test_step", "predict_step"):
        patch(undo, trainer.strategy, name, step)

    def lost_shares(may_read: Callable[[Reader], bool]) -> list[LostShares]:
        if comm.job.members is None or comm.job.is_detached:
            return []
        limits = [int(each) if math.isfinite(each) else None for each in loop.max_batches]
        return [each.lost_shares(limit, may_read) for each, limit in zip(passes, limits, strict=True)]

    return lost_shares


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
