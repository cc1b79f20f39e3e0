"""One call of ``Trainer.fit``: the parts that adapt it, and what is done around its validations and checkpoints."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_distrain.checkpoint import schema
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.patches import model_checkpoint, monitors
from lightning_distrain.frontends.lightning.patches.feed import TrainingFeed
from lightning_distrain.frontends.lightning.patches.logged import Logging
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.frontends.lightning.patches.rejoin import Rejoin
from lightning_distrain.frontends.lightning.patches.resume import LoopPoint
from lightning_distrain.frontends.lightning.patches.steps import Steps
from lightning_distrain.frontends.lightning.patches.stopping import Stopping
from lightning_distrain.frontends.lightning.patches.trainer_state import TrainerState
from lightning_distrain.local_sgd import weight_copies
from lightning_distrain.log import log
from lightning_distrain.rng import random_state


class Fit:
    def __init__(self, trainer: Any, engine: Engine, logging: Logging, undo: ExitStack) -> None:
        self.engine, self.running = engine, True
        self._trainer, self._undo = trainer, undo
        self._loaded: dict[str, Any] | None = None
        self._loaded_gradients: dict[Tensor, Tensor] = {}
        self._own_folders = {each: getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks}
        self._was_training_before_checkpoint, self._was_written = False, True
        loop, recovery = trainer.fit_loop.epoch_loop, engine.recovery
        self.stopping = Stopping(trainer, engine, lambda: self.state.folder, undo)
        self.rejoin = None if recovery is None else Rejoin(trainer, engine, recovery, self.stopping.stop, undo)
        self.feed = TrainingFeed(trainer, engine, self.rejoin, undo)
        undo.callback(self._end)
        self.point = LoopPoint(trainer)
        self.state: TrainerState = TrainerState(trainer, engine, self.feed, self.point)
        self.steps = Steps(trainer, engine, self.feed, undo)
        self.logged = logging.adapt(loop._results)
        if recovery is not None:
            recovery.job.on_failure = self.state.rescue
            undo.callback(setattr, recovery.job, "on_failure", lambda: None)
        monitors.show_metrics(trainer, engine)
        # The public property would compute the values, with collectives.
        engine.observer.logged = lambda: trainer._logger_connector._callback_metrics
        if engine.replica.local is not None and engine.comm.mesh is None:
            engine.replica.local.weight_copies = self._weight_copies
        # The averaged weights must be in the model before the validation's first hook, and stay until after its last.
        patch(undo, loop.val_loop, "run", self._validate)

    def before_training(self) -> None:
        """Prepare the training, before the user's ``on_train_start`` hooks."""
        for parameter, grad in self._loaded_gradients.items():  # Lightning has called zero_grad since the load.
            parameter.grad = grad
        if self.rejoin is not None:
            self.rejoin.before_training()
        self._loaded_gradients = {}
        if self._trainer.lightning_module.automatic_optimization:
            self.engine.data.accumulation = self._trainer.accumulate_grad_batches
        self.engine.start()
        self.stopping.handle_sigusr1()

    def start(self) -> None:
        """Adapt the callbacks and restore the random state, after the user's ``on_train_start`` hooks."""
        trainer, engine, callbacks = self._trainer, self.engine, module_beside(self._trainer, "callbacks")
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.LearningRateMonitor):
                # The optimizer has the scaled rates only during its step.
                patch(self._undo, callback, "_extract_stats", self._with_applied_rates)
            if isinstance(callback, callbacks.ModelCheckpoint):
                own = self._own_folders.get(callback) or os.path.join(trainer.default_root_dir, "checkpoints")
                model_checkpoint.adapt(callback, engine.comm, own, lambda: self._was_written, self._undo)
        if self._loaded is not None and not engine.comm.job.is_detached:
            engine.saved_state.restore_random(self._loaded)
        self._loaded = None

    def before_step(self, batch: Any) -> None:
        if self.rejoin is not None and self.steps.extra_batches is not None:
            self.steps.extra_batches.after_first_hooks(batch)
            self.rejoin.before_step()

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

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers = self._trainer.optimizers
        for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
            if schema.KEY not in saved:
                # Another strategy wrote it. Its global step counts the steps of all optimizers.
                self.engine.replica.optimizer_steps[optimizer].updates = checkpoint["global_step"] // len(optimizers)
        self.engine.replica.refresh()
        parameters = (each for group in self.engine.replica.groups for each in group.parameters.values())
        self._loaded_gradients = {each: each.grad for each in parameters if each.grad is not None}
        if (saved := checkpoint.get(schema.KEY)) is not None:
            schema.check_format(saved)
            self._loaded = saved
            workers = saved["workers"]
            reenters = self.point.load(workers[self.engine.comm.rank % len(workers)]["loop"])
            self.feed.load([worker["data"] for worker in workers], reenters)

    def leave_together(self, run_last_hooks: Callable[[], None]) -> None:
        """Wait for the other workers, and leave the averaged weights in the model."""
        engine = self.engine
        engine.replica.check_progress()
        engine.replica.swap_in_averaged(exactly=True)
        engine.comm.barrier("the end of fit")
        run_last_hooks()
        # A callback may have changed the weights, as WeightAveraging does.
        engine.replica.swap_in_averaged(exactly=True)
        if (staleness := engine.replica.staleness) is not None and engine.comm.rank == 0:
            log.info(f"Staleness: {staleness.mean:.1f} pushes on average, {staleness.max} at most.")

    def _weight_copies(self) -> dict[str, Tensor]:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        attributes = {
            f"{getattr(owner, 'state_key', '')}.{name}": value
            for owner in owners
            for name, value in vars(owner).items()
        }
        return weight_copies.find(self.engine.replica.modules, attributes)

    def _end(self) -> None:
        """End the fit, and keep the random state for a checkpoint that is saved later, such as after a test."""
        self.running = False
        self.feed.close_epoch()
        self.engine.saved_state.random_to_save = random_state.capture(self.engine.comm.device)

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
                self.point.is_validating = True
                results = original()
                self.point.is_validating = False
                return results
            finally:
                # Also if one of the user's hooks has failed on the incomplete results.
                if self.stopping.is_validation_cut_short:
                    self.stopping.stop()
                engine.saved_state.random_to_save = earlier

    def _with_applied_rates(self, original: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            for update in self.engine.replica.optimizer_steps.values():
                stack.enter_context(update.applied_rates())
            return original(*args)
