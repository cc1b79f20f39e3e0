"""The loader of a hand-written loop, which has to find out whether each pass is for training or for evaluation."""

import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch

from lightning_distrain.checkpoint import schema
from lightning_distrain.data import starts
from lightning_distrain.data.batch_queue import BatchQueue
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.dynamic_epoch import DynamicEpoch, new_batch_queue
from lightning_distrain.data.epoch import Epoch
from lightning_distrain.data.loader import (
    altered,
    batch_size_of_loader,
    has_exact_length,
    length_of,
    resized,
    seeded_alike,
)
from lightning_distrain.data.loader_workers import outlast_sigterm
from lightning_distrain.data.lost_shares import LostShares
from lightning_distrain.data.reader import Reader, shared_out
from lightning_distrain.data.shares import Shares
from lightning_distrain.data.stream_comparison import BY_SHARDS
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log

_BREAK_PATIENCE_SECONDS, _LATECOMERS_SECONDS = 5.0, 2.0
_STATE = "a loader's state_dict"
_READS_AHEAD = (
    "This worker has run out of batches before the others, and the loop reads ahead of the batch that it trains on, "
    "so a stand-in batch could not be told from a real one. Use drop_last=True, or train on each batch as it comes."
)


class WorkerLoader:
    """A loader that yields this worker's batches, and moves on to a new order after each pass.

    Once a backward pass has run inside the loop, the pass is for training, and all workers take the same steps.
    Otherwise it yields each of its samples once. Other attributes are the ``DataLoader``'s.
    """

    def __init__(
        self,
        loader: Any,
        engine: Engine,
        shard: bool,
        seed: int | None = None,
        heed_set_epoch: bool = True,
        by_batch: bool = False,
    ) -> None:
        """Wrap ``loader``. Fabric passes ``heed_set_epoch=False``, as its epoch count restarts at 0 after a resume.

        With ``by_batch``, the workers get the loader's own batches in turn, instead of its samples.
        """
        loader = resized(loader, engine.config.batch_size_per_worker)
        shares, present = engine.data.plan.shares_for(loader), Shares.of_present(engine.comm)
        global_batch = None if by_batch else engine.data.plan.global_batch(loader)
        loader = shared_out(loader, engine.comm, shares, shard, seed=seed, by_batch=by_batch, global_batch=global_batch)
        if (seeding := getattr(loader, "worker_init_fn", None)) is not (alike := seeded_alike(seeding, engine.comm)):
            loader = altered(loader, worker_init_fn=alike)
        if engine.loop is not None:
            outlast_sigterm(loader)
        engine.data.loader_batch_sizes.append(batch_size_of_loader(loader))
        # Fabric copies these attributes to its own wrapper.
        vars(self).update({name: value for name, value in getattr(loader, "__dict__", {}).items() if name[0] != "_"})
        self._loader, self._engine = loader, engine
        self._reader = Reader(
            loader, engine.comm, engine.data.random, shard, engine.data.keys.new("loader"), shares, present
        )
        self._shards = self._reader.shards
        self._next_number = 0
        self._heed_set_epoch = heed_set_epoch
        self._number_seen = 0
        self._running: tuple[int, Epoch] | None = None
        self._is_between_epochs = True
        self._saved: dict[str, Any] | None = None
        self.take_number(engine.data.keys.counts["loader"])
        self._queue: BatchQueue | None = None
        """The batch queue of a pass that the loop left without training, which the next pass reuses."""
        self._loop = engine.loop
        if engine.loop is not None:
            engine.loop.progress.loaders.add(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        """Return the number of steps in a training epoch."""
        if self._shards is not None:
            return self._shards.steps()
        return len(self._loader) if (length := self._reader.length()) is None else length

    def __iter__(self) -> Iterator[Any]:
        is_training, loop, job = self._is_about_to_train(), self._loop, self._engine.comm.job
        if loop is None or not is_training:
            yield from [self.any_batch()] if job.is_detached else self._pass(is_training)
            return
        if not loop.before_pass(self):
            return
        loop.progress.running[self.number], activity = self, self._engine.activity
        try:
            yield from self._pass(is_training)
        finally:
            loop.end_pass(self, has_trained=self._engine.activity > activity and not sys.is_finalizing())

    def take_number(self, number: int) -> None:
        """Take the number that this loader has on the other workers, which have set up more loaders before it."""
        self.number, self._key = number, f"{self._engine.data.keys.prefix}/loader/{number}"
        self._engine.data.readers[number], self._reader.name = self._reader, self._key

    def announcements_heard(self) -> int:
        return epoch.queue.heard if self._running and isinstance(epoch := self._running[1], DynamicEpoch) else 0

    def note_meeting(self, heard: int) -> None:
        if self._running and isinstance(epoch := self._running[1], DynamicEpoch):
            epoch.queue.note_meeting(heard)

    def state_between_passes(self) -> dict[str, Any]:
        """Return a ``state_dict`` from which the next pass begins. It needs no other worker."""
        return self._state([None]) | {"epoch": self._next_number, "between_epochs": True}

    def state_in_pass(self, alone: bool, is_for_joiner: bool) -> dict[str, Any]:
        """Return a ``state_dict`` from which the latest pass resumes, even if no batch is left in it."""
        if self._running is None:
            return self._saved or self.state_between_passes()
        number, epoch = self._running
        places = [epoch.place(is_for_joiner)] if alone else self._gather_places()
        return self._state(places) | {"epoch": number, "between_epochs": False}

    def any_batch(self) -> Any:
        return Epoch(self._engine.data, [self._reader], 0, is_training=False).cursor.stand_in()

    def _pass(self, is_training: bool) -> Generator[Any, None, None]:
        engine, earlier, saved = self._engine, self._running, self._saved
        # A look at the data before training must not start the clock.
        if is_training and engine.activity:
            engine.observer.note_work()
        else:
            engine.observer.pause()
        number, epoch = self._running = self._begin_epoch(is_training)
        # A stream that is yet to be compared between the workers needs all of them anyway.
        if not is_training and (self._is_shared_out or self._reader.is_undecided):
            engine.replica.swap_in_averaged()
        was_between, self._is_between_epochs = self._is_between_epochs, False
        activity, finished, resumed = engine.activity, False, epoch.is_resumed
        at_last_draw, began_ahead, draws = None, False, engine.data.random.forwards_that_drew
        started = time.monotonic()
        try:
            while self._goes_on(epoch, trained=resumed or engine.activity > activity, is_training=is_training):
                # The loop reads ahead if it draws two batches without training, at the epoch's start or just now.
                reads_ahead = engine.activity == at_last_draw
                began_ahead |= reads_ahead and engine.activity == activity
                epoch.reads_ahead = began_ahead
                if (reads_ahead or began_ahead) and not epoch.is_catching_up and not epoch.cursor.has_batch():
                    raise ConfigurationError(_READS_AHEAD)
                if began_ahead and engine.activity == activity and is_training and not resumed:
                    engine.replica.resume_window(is_owed=False)  # The loop may be skipping to a checkpoint's batch.
                at_last_draw = engine.activity
                engine.data.is_evaluating = not is_training and engine.activity == activity
                if engine.data.is_evaluating and self._loop is not None and not engine.replica.is_asynchronous:
                    self._loop.heed_signal(f"{self._key}/stop/{number}", started)
                if not engine.data.is_evaluating:
                    engine.replica.swap_out_averaged()
                if engine.activity > activity:
                    engine.observer.note_work()
                yield epoch.draw()
            finished = True
        except GeneratorExit:
            if engine.activity == activity and not self._others_may_be_waiting(epoch):
                # The loop only looked at a batch, which must not move the place that a checkpoint stores.
                self._running, self._saved, self._next_number = earlier, saved, number
                self._is_between_epochs = was_between
                if isinstance(epoch, DynamicEpoch):
                    self._queue = epoch.give_back()
                raise
            if engine.activity > activity:
                self._average_after_break(number)
                raise
        finally:
            engine.data.is_evaluating = False
            epoch.close()
        self._is_between_epochs = finished
        engine.observer.pause()
        if isinstance(epoch, DynamicEpoch) or engine.activity > activity or resumed:
            engine.replica.swap_in_averaged()
        if engine.activity == activity and not isinstance(epoch, DynamicEpoch):
            is_checked = finished and not resumed and self._loop is not None and self._is_read_by_all(number)
            if is_checked or self._shards_are_uneven(epoch.tail()):
                engine.comm.idle_until_all_are()
                yield from self._evaluate_lost_shares(epoch) if is_checked else ()
                engine.data.random.level(engine.data.random.forwards_that_drew - draws)

    def _is_read_by_all(self, number: int) -> bool:
        """Return whether all workers have evaluated a share. A loader that is not split may be one worker's alone."""
        if not self._reader.is_split_by_user:
            return True
        if not starts.is_split(self._reader):
            return False
        job, owners = self._engine.comm.job, self._reader.shares.owners(self._engine.comm)
        notes = [starts.start_of(self._reader, share) or {} for share, owner in enumerate(owners) if owner]
        have_begun = all(note.get("number") == number for note in notes)
        patience = self._engine.config.timeouts.collective / 2 if have_begun else _LATECOMERS_SECONDS
        return job.all_come(f"{self._key}/end/{number}", patience)

    def _evaluate_lost_shares(self, epoch: Epoch) -> Iterator[Any]:
        assert self._loop is not None
        lost = LostShares(self._reader, epoch.others[0])
        while lost.are_due:
            if shares := lost.unreadable():
                self._loop.give_up_in_evaluation(shares)
            yield from lost.take()
            self._engine.comm.idle_until_all_are()

    def _average_after_break(self, number: int) -> None:
        """Under local steps, swap in the averaged weights after a ``break``, as at the loop's normal end.

        An exception on one worker closes the loop in the same way, and that worker must not start a collective. So the
        workers first check through the job's store that all have left the loop.
        """
        engine, job = self._engine, self._engine.comm.job
        if not engine.replica.steps_alone or not job.connected or job.failed or job.is_detached or sys.is_finalizing():
            return
        period = (engine.replica.in_force.sync_frequency or 1) * engine.observer.meter.recent_step.seconds
        patience = min(_BREAK_PATIENCE_SECONDS + 2 * period, engine.config.timeouts.collective / 2)
        if job.all_come(f"{self._key}/break/{number}", patience):
            engine.replica.swap_in_averaged()
        else:
            log.warning(
                f"Worker {engine.comm.rank} has left a training loop, and not all others did within "
                f"{patience:.0f} s. Its model has its own weights until sync_parameters() or a checkpoint."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the place in it. Every worker must call it, and all get the same result."""
        if self._saved is not None:
            return self._saved
        return self._state(self._gather_places())

    def _gather_places(self) -> list[Any]:
        """Return each worker's place. It is taken again after a loss, which changes the batches that it owes."""
        comm, epoch = self._engine.comm, None if self._running is None else self._running[1]
        while True:
            members, places = comm.job.members, comm.all_gather_object(_STATE, epoch and epoch.state())
            if comm.job.members == members:
                return places

    def _state(self, places: list[Any]) -> dict[str, Any]:
        number = self._next_number if self._running is None else self._running[0]
        return {
            "format_version": schema.FORMAT_VERSION,
            "epoch": self._next_number if self._is_between_epochs else number,
            "between_epochs": self._is_between_epochs,
            "seed": None if self._shards is None else self._shards.seed,
            "workers": None if None in places else places,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        schema.check_format(saved)
        self._saved, self._running, self._queue = saved, None, None

    def _begin_epoch(self, is_training: bool) -> tuple[int, Epoch]:
        saved, self._saved = self._saved, None
        sampler = next((each for each in self._samplers() if isinstance(getattr(each, "epoch", None), int)), None)
        number = self._next_number
        if sampler is not None and self._heed_set_epoch and sampler.epoch != self._number_seen:
            number = sampler.epoch
        if saved is not None:
            number = saved["epoch"]
            if self._shards is not None and saved["seed"] is not None:
                self._shards.seed = saved["seed"]
        if sampler is not None:
            sampler.set_epoch(number)
        self._number_seen, self._next_number = number, number + 1
        if self._engine.replica.is_asynchronous and self._loop is not None:
            self._reader.share_among_present()
        elif self._engine.comm.job.founding.most_hosts and not is_training and not self._is_for_training:
            if self._reader.sizes is None:
                self._reader.share_among_present()
            self._reader.deal_among_present()
        if is_training and self._shards is not None and self._engine.replica.is_asynchronous:
            queue, self._queue = self._queue, None
            epoch: Epoch = DynamicEpoch(
                self._engine.data, self._reader, number, queue or new_batch_queue(self._engine.data, self._key), None
            )
        else:
            epoch = Epoch(self._engine.data, [self._reader], number, is_training=is_training)
        if saved is not None and saved["workers"] is not None:
            (epoch.follow if saved["between_epochs"] else epoch.resume)(saved["workers"])
        return number, epoch

    def _samplers(self) -> list[Any]:
        found = (
            getattr(self._loader, "sampler", None),
            getattr(getattr(self._loader, "batch_sampler", None), "sampler", None),
        )
        return [sampler for sampler in found if callable(getattr(sampler, "set_epoch", None))]

    def _goes_on(self, epoch: Epoch, trained: bool, is_training: bool) -> bool:
        if (loop := self._loop) is None or not is_training:
            return self._has_more(epoch, trained)
        if not self._engine.replica.is_asynchronous:
            return loop.has_batch(self.number, epoch, lambda: self._has_more(epoch, trained), trained)
        loop.listen()
        has_batch = self._has_more(epoch, trained)
        if not (trained or isinstance(epoch, DynamicEpoch) or loop.is_meeting_due):
            return has_batch
        has_news = isinstance(epoch, DynamicEpoch) and epoch.queue.heard > epoch.queue.heeded
        if has_batch and (has_news or loop.is_meeting_due):
            loop.meet(has_batch)
        while not has_batch and loop.meet(has_batch):
            continue
        return has_batch

    def _has_more(self, epoch: Epoch, trained: bool) -> bool:
        if trained:
            return epoch.has_more()
        has_batch, stream = epoch.cursor.has_batch(), self._reader.stream
        if (epoch.position and not epoch.owes_first_step) or not self._is_about_to_train():
            return has_batch
        # A worker that starts with no batch has no backward pass to show it that the loop trains.
        if stream is not None and stream.split == BY_SHARDS:
            return epoch.has_more()  # A filter may have emptied its shards.
        has_no_share = self._reader.shares.own is None and not self._engine.replica.is_asynchronous
        return has_batch or has_no_share or epoch.owes_first_step or (stream is not None and stream.owes_first_step)

    def _is_about_to_train(self) -> bool:
        return torch.is_grad_enabled() and any(module.training for module in self._engine.replica.modules)

    @property
    def _is_for_training(self) -> bool:
        return self._loop is not None and self.number in self._loop.progress.trained

    @property
    def _is_shared_out(self) -> bool:
        return self._shards is not None or (self._reader.stream is not None and self._reader.stream.is_shared_out)

    def _shards_are_uneven(self, tail: Tail) -> bool:
        shards = self._shards
        if shards is None or length_of(self._loader) is None or not has_exact_length(self._loader):
            return self._is_shared_out
        return shards.is_uneven(tail)

    def _others_may_be_waiting(self, epoch: Epoch) -> bool:
        """Return whether this worker reached the last step, so that others without a batch for it may be waiting."""
        if isinstance(epoch, DynamicEpoch):
            return False
        return (
            length_of(self._loader) is not None
            and self._shards_are_uneven(epoch.tail())
            and epoch.position >= len(self)
        )
