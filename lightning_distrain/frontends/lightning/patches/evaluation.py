"""Lets the validation, test and prediction loops run on shards of unequal length, so that each sample counts once."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from lightning_distrain.averaging import consistency
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.loader import altered, is_indexed
from lightning_distrain.data.lost_shares import LostShares
from lightning_distrain.data.reader import Reader, shared_out
from lightning_distrain.data.shares import Shares
from lightning_distrain.errors import CommunicationError
from lightning_distrain.frontends.lightning.patches.fit import Fit
from lightning_distrain.frontends.lightning.patches.loaders import wants_sharding
from lightning_distrain.frontends.lightning.patches.logged import Logging
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.frontends.lightning.patches.reading import Reading
from lightning_distrain.model_parallel.splitting import parts_of
from lightning_distrain.replica.split_replica import share_parts


def adapt(trainer: Any, comm: Communicator, logging: Logging, predict_by_batch: bool, undo: ExitStack) -> Reading:
    """Adapt the loop that evaluates or predicts in this run, and return what reads its data."""
    if trainer.state.fn == "predict":
        return _adapt_prediction(trainer, comm, predict_by_batch, undo)
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return _Evaluation(trainer, loops[trainer.state.fn.value], comm, logging, undo).reading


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

    def __init__(self, trainer: Any, loop: Any, comm: Communicator, logging: Logging, undo: ExitStack) -> None:
        self._trainer, self._loop, self._comm, self._logged = trainer, loop, comm, logging.adapt(loop._results)
        self._run_step, self._store_outputs = loop._evaluation_step, loop._store_dataloader_outputs
        self.reading = Reading(trainer, loop, comm, self._prepare, undo, self._start)
        # A worker must wait for the others after each loader, and before the epoch's last hooks.
        patch(undo, loop, "_evaluation_step", self._step)
        patch(undo, loop, "on_run_end", self._end)
        # Lightning calls it when the loader changes, which a worker with an empty shard never sees.
        patch(undo, loop, "_store_dataloader_outputs", lambda _: None)

    def _prepare(self, loader: Any, shares: Shares) -> Any:
        return shared_out(loader, self._comm, shares, wants_sharding(self._trainer))

    def _start(self) -> None:
        self._finished_loaders, self._had_batches, self._batches_run = 0, False, 0
        self._fit: Fit | None = self._trainer.strategy._fit if self._trainer.state.fn == "fit" else None
        # Batches that combine several loaders cannot be made for another share.
        is_sanity_check, is_sequential = self._trainer.sanity_checking, self._loop._is_sequential
        self._lost: list[LostShares] = [] if is_sanity_check else self.reading.lost_shares(lambda _: is_sequential)

    @property
    def _is_cut_short(self) -> bool:
        return self._fit is not None and self._fit.stopping.is_validation_cut_short

    def _step(self, original: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        self._finish_loaders(dataloader_idx)
        # Not before the first batch, so that the user's hooks have some results.
        if self._fit is not None and self._batches_run:
            self._fit.stopping.before_validation_batch()
        if self._is_cut_short:
            raise StopIteration
        self._had_batches, self._batches_run = True, self._batches_run + 1
        original(batch, batch_idx, dataloader_idx, *rest)

    def _end(self, original: Callable[[], Any]) -> Any:
        if self._fit is not None:
            self._fit.point.end_validation()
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
        if self._fit is None:
            self._comm.idle_until_all_are()
        else:
            self._fit.stopping.meet_in_validation(is_done=True)

    def _has_lost_shares(self, index: int) -> bool:
        return bool(self._lost) and self._lost[index].are_due and not self._is_cut_short

    def _take_over(self, index: int) -> None:
        while self._has_lost_shares(index):
            if shares := self._lost[index].unreadable():
                if self._fit is None:
                    raise _incomplete(shares)
                self._fit.stopping.give_up_validation(shares)
                return
            for number, batch in enumerate(self._lost[index].take(), self._batches_run):
                self._had_batches = True
                self._run_step(batch, number, index, None)
            self._wait_for_others()


def _adapt_prediction(trainer: Any, comm: Communicator, by_batch: bool, undo: ExitStack) -> Reading:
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
        all_lost = reading.lost_shares(can_take_over)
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
    reading = Reading(trainer, loop, comm, prepare, undo)
    patch(undo, loop, "on_run_end", end)  # Lost shares must be predicted before the results are returned.
    return reading


def _incomplete(shares: list[int]) -> CommunicationError:
    return CommunicationError(
        f"The results of lost worker(s) {shares} are gone, and no other worker can read their data. Run it again.",
        on_all_workers=True,
    )
