"""Adapts the Trainer's fit loop: resuming, stopping on a signal, steps without a loss, and what monitors see."""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_distrain.checkpoint import schema
from lightning_distrain.comm.signals import FINISH, REQUEUE, STOP
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.collectives import Collectives
from lightning_distrain.frontends.lightning.patches import model_checkpoint, monitors
from lightning_distrain.frontends.lightning.patches.extra_batches import ExtraBatches
from lightning_distrain.frontends.lightning.patches.feed import TrainingFeed
from lightning_distrain.frontends.lightning.patches.logged import LoggedValues
from lightning_distrain.frontends.lightning.patches.names import ignoring, module_beside, patch
from lightning_distrain.frontends.lightning.patches.rejoin import Rejoin
from lightning_distrain.frontends.lightning.patches.resume import LoopPoint
from lightning_distrain.frontends.lightning.patches.trainer_state import TrainerState
from lightning_distrain.frontends.lightning.patches.validation_stop import ValidationStop
from lightning_distrain.local_sgd import weight_copies
from lightning_distrain.log import log
from lightning_distrain.membership.process import STOPPED_STATUS, handle_unless_taken
from lightning_distrain.rng import random_state

_STOP_PATIENCE_SECONDS = 5.0


class Fit:
    def __init__(self, trainer: Any, engine: Engine, collectives: Collectives, undo: ExitStack) -> None:
        self.engine = engine
        self.running = True
        self.stopped_together = False
        self.step_has_no_loss = False
        self._trainer, self._collectives, self._undo = trainer, collectives, undo
        self._loaded: dict[str, Any] | None = None
        self._all_should_stop = False
        self._name = engine.data.keys.new("fit")
        self._last_output: Any = None
        self._own_folders = {each: getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks}
        self._was_training_before_checkpoint, self._was_written = False, True
        self.validation_stop = ValidationStop(trainer, engine)

        loop, signals = trainer.fit_loop.epoch_loop, trainer._signal_connector
        recovery = engine.recovery
        self._rejoin = None if recovery is None else Rejoin(trainer, engine, recovery, self._stop, undo)
        self._feed = TrainingFeed(trainer, engine, self._rejoin, undo)
        undo.callback(self._end)
        self._point = LoopPoint(trainer, undo)
        self.state = TrainerState(trainer, engine, self._feed, self._point)
        if recovery is not None:
            recovery.job.on_failure = self.state.rescue
            undo.callback(setattr, recovery.job, "on_failure", lambda: None)
        monitors.show_metrics(trainer, engine)
        if engine.replica.local is not None and engine.comm.mesh is None:
            engine.replica.local.weight_copies = self._weight_copies
        self._logged = LoggedValues(trainer, loop._results, engine.comm, collectives, undo)
        self._requeue = signals._slurm_sigusr_handler_fn
        # Lightning's handlers and its check before each batch run collectives that the other workers may not be in.
        patch(undo, loop, "_broadcast_sigterm_tensor", lambda _: None)
        patch(undo, signals, "_sigterm_notifier_fn", lambda *_: self._note_sigterm())
        patch(undo, signals, "_slurm_sigusr_handler_fn", lambda *_: self._note_requeue())
        patch(undo, loop, "on_advance_end", self._end_batch)
        patch(undo, loop, "reset", self._reset)
        patch(undo, loop, "_get_monitor_value", self._agreed_monitor_value)
        patch(undo, loop.automatic_optimization, "run", self._run_step)
        for hooks in ("post_backward", "_after_closure"):
            patch(undo, trainer.precision_plugin, hooks, self._run_gradient_hooks)
        patch(undo, loop.val_loop, "run", self._validate)
        patch(undo, trainer.fit_loop, "on_save_checkpoint", self._without_drawing)
        patch(undo, trainer.fit_loop, "on_run_start", self._announce)
        patch(undo, trainer.fit_loop, "on_run_end", self._leave_together)
        patch(undo, trainer.fit_loop, "on_advance_start", self._start_epoch)
        patch(undo, trainer.fit_loop, "on_advance_end", self._end_epoch)
        self.extra_batches = (
            None if recovery is None else ExtraBatches(trainer, engine, recovery.deferral, self._feed, undo)
        )

    def start(self) -> None:
        trainer, engine = self._trainer, self.engine
        monitor = module_beside(trainer, "callbacks").LearningRateMonitor
        for callback in trainer.callbacks:
            if isinstance(callback, monitor):
                patch(self._undo, callback, "_extract_stats", self._with_applied_rates)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, module_beside(trainer, "callbacks").ModelCheckpoint):
                model_checkpoint.adapt(callback, lambda: self._was_written, self._undo)
                if engine.recovery is not None:
                    own = self._own_folders.get(callback) or os.path.join(trainer.default_root_dir, "checkpoints")
                    model_checkpoint.keep_folder_on_host(callback, own, engine.comm, self._undo)
        if self._loaded is not None and not engine.comm.job.is_detached:
            engine.saved_state.restore_random(self._loaded)
        self._loaded = None

    @property
    def passes_over_step(self) -> bool:
        """Whether to skip an asynchronous stand-in batch. It does run if no earlier output can be given to hooks."""
        engine = self.engine
        return engine.replica.is_asynchronous and engine.data.weights.is_stand_in and self._last_output is not None

    def before_step(self, batch: Any) -> None:
        if self._rejoin is not None and self.extra_batches is not None:
            self.extra_batches.after_first_hooks(batch)
            self._rejoin.before_step()

    def before_checkpoint(self) -> None:
        local = self.engine.replica.local
        self.engine.observer.pause()
        self._was_training_before_checkpoint |= self.running and local is not None and not local.averaged.is_swapped_in
        self.engine.replica.swap_in_averaged()

    def after_checkpoint(self, is_written: bool) -> None:
        """Record whether the file was written, and swap the averaged weights out again if training was under way."""
        self._was_written = is_written or self.engine.comm.job.is_detached
        if self._was_training_before_checkpoint:
            self.engine.replica.swap_out_averaged()
        self._was_training_before_checkpoint = False

    def no_loss(self) -> Tensor:
        """Return a zero to replace a loss of None, so that this worker still joins the gradient exchange."""
        self.step_has_no_loss = True
        return torch.zeros((), device=self.engine.comm.device)

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers = self._trainer.optimizers
        for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
            if schema.KEY not in saved:
                # Another strategy wrote it. Its global step counts the steps of all optimizers.
                self.engine.replica.optimizer_steps[optimizer].updates = checkpoint["global_step"] // len(optimizers)
        self.engine.replica.refresh()
        if (saved := checkpoint.get(schema.KEY)) is not None:
            schema.check_format(saved)
            self._loaded = saved
            workers = saved["workers"]
            reenters = self._point.load(workers[self.engine.comm.rank % len(workers)]["loop"])
            self._feed.load([worker["data"] for worker in workers], reenters)

    def _weight_copies(self) -> dict[str, Tensor]:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        attributes = {
            f"{getattr(owner, 'state_key', '')}.{name}": value
            for owner in owners
            for name, value in vars(owner).items()
        }
        return weight_copies.find(self.engine.replica.modules, attributes)

    def _note_requeue(self) -> None:
        self.engine.signals.request(REQUEUE)
        self._note_sigterm(is_for_all=True)

    def _note_sigterm(self, is_for_all: bool = False) -> None:
        if self.engine.recovery is None:
            self.engine.signals.request(STOP)
        else:
            self.engine.recovery.note_signal(is_for_all)
        self.validation_stop.flag.raise_it()

    def _end(self) -> None:
        """End the fit, and keep the random state for a checkpoint that is saved later, such as after a test."""
        self.running = False
        self._feed.end_epoch()
        self.engine.saved_state.random_to_save = random_state.capture(self.engine.comm.device)

    def _without_drawing(self, original: Callable[[], Any]) -> Any:
        """Run ``original`` and restore the random state, as a loader that is asked for its state may draw a seed."""
        with random_state.preserved():
            return original()

    def _announce(self, original: Callable[[], None]) -> None:
        """Start the engine, which logs its summary before the progress bar is drawn, and handle SIGUSR1."""
        if self._trainer.lightning_module.automatic_optimization:
            self.engine.data.accumulation = self._trainer.accumulate_grad_batches
        self.engine.start()
        # After Lightning has installed its own handler, which it does only under SLURM.
        self._undo.callback(handle_unless_taken(signal.SIGUSR1, partial(self._note_sigterm, is_for_all=True)))
        original()
        self._agree_on_should_stop("start")

    def _start_epoch(self, original: Callable[[], None]) -> None:
        original()
        self._agree_on_should_stop("epoch_start")

    def _run_step(self, original: Callable[..., Any], *args: Any) -> Any:
        try:
            passes_over, output = self.passes_over_step, original(*args)
            if not passes_over:
                output = {} if self.step_has_no_loss else output
            if not self.engine.replica.is_asynchronous:
                return output
            self._last_output = self._last_output if passes_over else output
            return self._last_output
        finally:
            self.step_has_no_loss = False

    def _run_gradient_hooks(self, original: Callable[..., Any], first: Any, *rest: Any) -> Any:
        """Run the gradient hooks. For a stand-in batch under local steps, give them zeros; if asynchronous, skip."""
        engine = self.engine
        if not (engine.replica.steps_alone and engine.data.weights.is_stand_in):
            return original(first, *rest)
        if engine.replica.is_asynchronous:
            return first
        empty = [
            each for each in self._trainer.lightning_module.parameters() if each.requires_grad and each.grad is None
        ]
        for parameter in empty:
            parameter.grad = torch.zeros_like(parameter)
        try:
            return original(first, *rest)
        finally:
            for parameter in empty:
                parameter.grad = None

    def _validate(self, original: Callable[[], Any]) -> Any:
        """Validate on the averaged weights, then restore the random state, as a resume may repeat or skip this."""
        engine, earlier = self.engine, self.engine.saved_state.random_to_save
        engine.observer.pause()
        engine.replica.swap_in_averaged()
        if engine.recovery is not None:
            engine.recovery.checkpoints.note_weights()
        with random_state.preserved(engine.comm.device) as before:
            engine.saved_state.random_to_save = earlier or before
            try:
                self._point.is_validating = True
                results = original()
                self._point.is_validating = False
                return results
            finally:
                # Also if one of the user's hooks has failed on the incomplete results.
                if self.validation_stop.is_cut_short:
                    self._stop()
                engine.saved_state.random_to_save = earlier

    def _reset(self, original: Callable[[], None]) -> None:
        with ignoring("You're resuming from a checkpoint that ended before the epoch"):
            original()

    def _end_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        agreed = self.engine.signals.agreed
        self.engine.data.weights.note_step_end()
        self._agree_on_should_stop("batch_end")
        original(fetcher)
        self._agree_on_should_stop("validation_end")
        recovery = self.engine.recovery
        if STOP in agreed and (recovery is None or recovery.must_stop()):
            self._stop()

    def _stop(self) -> NoReturn:
        trainer, recovery, signals = self._trainer, self.engine.recovery, self.engine.signals
        trainer.save_checkpoint(path := os.path.join(self.state.folder, "interrupted.ckpt"), weights_only=False)
        if any(self.engine.comm.all_gather_object("the agreement to stop", signals.is_known(REQUEUE))):
            self._requeue(trainer._accelerator_connector.cluster_environment.requeue_signal, None)
            # srun may end all tasks when one exits, and it is worker 0 that asks for the requeueing.
            self.engine.comm.barrier("the requeueing of the job")
        self.stopped_together = True
        if recovery is not None and recovery.job.ending is not None:
            raise recovery.failure(path, self.state.folder)
        if trainer.is_global_zero:
            log.warning(f"Stopped by a signal after step {trainer.global_step}. To resume, use the checkpoint {path}")
        trainer._signal_connector.received_sigterm = True
        raise module_beside(trainer, "utilities.exceptions").SIGTERMException(STOPPED_STATUS)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.engine.observer.pause()
        self._feed.end_epoch()
        if self.engine.replica.is_asynchronous:
            self.engine.replica.swap_in_averaged()  # All wait here anyway, and their own weights are stale.
        self._logged.settle()
        original()
        self._agree_on_should_stop("epoch_end")

    def _leave_together(self, original: Callable[[], None]) -> None:
        """End the fit with a barrier, as a worker may still need the job's store, which closes with worker 0."""
        engine = self.engine
        engine.replica.check_progress()
        engine.replica.swap_in_averaged()
        engine.comm.barrier("the end of fit")
        original()
        engine.replica.swap_in_averaged()  # A callback may have changed the weights, as WeightAveraging does.
        if (staleness := engine.replica.staleness) is not None and engine.comm.rank == 0:
            log.info(f"Staleness: {staleness.mean:.1f} pushes on average, {staleness.max} at most.")

    def _agree_on_should_stop(self, point: str) -> None:
        """Keep ``should_stop`` if all workers set it. Otherwise clear it, and send it with the next exchange."""
        trainer, signals = self._trainer, self.engine.signals
        if signals.take(FINISH):
            trainer.should_stop = True
        elif trainer.should_stop and not self._all_should_stop:
            store_key = f"{self._name}/{trainer.current_epoch}/{trainer.fit_loop.total_batch_idx}/{point}"
            patience = min(_STOP_PATIENCE_SECONDS, self.engine.config.timeouts.collective / 4)
            job = self.engine.comm.job
            trainer.should_stop = job.is_detached or job.retry_on_reconfigure(
                lambda: job.store.all_come(store_key, patience)
            )
            if not trainer.should_stop:
                signals.request(FINISH)
        self._all_should_stop = trainer.should_stop

    def _agreed_monitor_value(self, original: Callable[[str], Any], key: str) -> float | None:
        """Return the workers' mean of the monitored value, so that ``ReduceLROnPlateau`` acts alike on all of them."""
        own = original(key)
        values = self.engine.comm.all_gather_object(
            f"the scheduler's reading of {key!r}", None if own is None else float(own)
        )
        known = [value for value in values if value is not None]
        if len(set(known)) <= 1:
            return known[0] if known else None
        return float(sum(known) / len(known))

    def _with_applied_rates(self, original: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            for update in self.engine.replica.optimizer_steps.values():
                stack.enter_context(update.applied_rates())
            return original(*args)
