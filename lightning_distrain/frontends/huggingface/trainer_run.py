"""One call of ``Trainer.train``: the callback that resumes, joins and ends it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lightning_distrain.averaging.consistency import broadcast_module
from lightning_distrain.frontends.huggingface import checkpoints
from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.trainer_accelerator import TrainerAccelerator
from lightning_distrain.frontends.huggingface.trainer_logs import TrainingLogs, start_reporting
from lightning_distrain.frontends.huggingface.trainer_state import TrainerProgress
from lightning_distrain.frontends.huggingface.trainer_steps import TrainerSteps
from lightning_distrain.patching import replace_method


class TrainerRun(TrainerCallback):
    """It comes before all other callbacks, so that they see the restored state."""

    steps: TrainerSteps

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self._undo = trainer, undo
        self._accelerator: TrainerAccelerator = trainer.accelerator
        self.engine = self._accelerator._new_engine()
        self.engine.data.accumulation = trainer.args.gradient_accumulation_steps
        self.engine.ownership.may_give_up = False
        self.logs = TrainingLogs(self.engine.comm)
        self.checkpoint: Path | None = None
        """The folder of Trainer's own checkpoint that the run resumes from."""
        self.epochs: int | None = None
        """The number of epochs to show, if Trainer's loop has been given another."""
        self._is_reporting = False
        if self.engine.recovery is not None:
            self.engine.recovery.deferral.is_inside_backward = True
        # On the object, so that they come before the methods of any subclass.
        undo.callback(replace_method(trainer, "get_train_dataloader", self._set_up_loader))
        trainer.callback_handler.callbacks.insert(0, self)
        undo.callback(trainer.callback_handler.callbacks.remove, self)
        undo.callback(self.engine.close)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, engine = self._trainer, self.engine
        self._is_reporting, state.num_train_epochs = state.is_world_process_zero, self.epochs or state.num_train_epochs
        if self.checkpoint is not None and (saved := checkpoints.load(engine, self.checkpoint)) is not None:
            engine.saved_state.restore_random(saved)
            if not args.ignore_data_skip:
                self.steps.loader.load_state_dict(saved["loaders"][0])
        if engine.loop is not None:
            engine.loop.restore({"trainer": TrainerProgress(trainer, self.steps), "scheduler": trainer.lr_scheduler})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch, self.steps.drawn = self.steps.epoch, 0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps.end_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.engine.loop is not None and not self.engine.comm.job.is_detached:
            self.engine.loop.between_steps()  # Writes the recovery checkpoint now, as no step may follow.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.load_best_model_at_end:  # Other hosts may not have the best checkpoint.
            broadcast_module(self.engine.comm, self._trainer.model)

    def follow_rank(self) -> None:
        """Take over the logging if this worker has become the main one."""
        if self._trainer.state.is_world_process_zero and not self._is_reporting and self.engine.has_started:
            self._is_reporting = True
            start_reporting(self._trainer)

    def finish(self) -> None:
        """Leave the workers' mean weights in the model, and give the optimizer its own methods back."""
        self.steps.close()
        self.engine.replica.check_progress()
        self.engine.replica.swap_in_averaged(exactly=True)
        self.engine.close()

    def _set_up_loader(self, original: Any) -> PreparedLoader:
        if hasattr(self, "steps"):  # A callback wants to look at the data.
            return self._accelerator.prepare_data_loader(original())
        loader: PreparedLoader = self._accelerator.prepare_data_loader(original())
        self._accelerator._set_up_for_training(loader)
        self.steps = steps = TrainerSteps(self._trainer, self._accelerator, loader)
        self._undo.callback(steps.close)
        for method in (steps.get_batch_samples, steps.training_step):
            self._undo.callback(replace_method(self._trainer, method.__name__, method))
        return loader
