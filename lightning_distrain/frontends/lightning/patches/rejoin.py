"""Adapts the Trainer to ``min_workers``: resuming, joining a running fit, and the progress bar of a new worker 0."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from lightning_distrain.checkpoint import schema
from lightning_distrain.checkpoint.newest import newest_checkpoint
from lightning_distrain.comm.signals import ADMIT
from lightning_distrain.data.epoch import Epoch
from lightning_distrain.engine.engine import START, Engine
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.recovery import heal
from lightning_distrain.recovery.manager import RecoveryManager

FOR_JOINER = "distrain_trainer"
# ModelCheckpoint leaves these out of its state_dict, but they decide when a worker calls a collective.
CHECKPOINT_ATTRIBUTES = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class Rejoin:
    def __init__(
        self, trainer: Any, engine: Engine, recovery: RecoveryManager, stop: Callable[[], NoReturn], undo: ExitStack
    ) -> None:
        """Patch how the Trainer restores its state. ``stop()`` must end the fit with a checkpoint."""
        self._trainer, self._engine, self._recovery, self._job = trainer, engine, recovery, recovery.job
        self._stop, self._undo = stop, undo
        self.is_past = False
        """Whether this worker is a joiner, and the job has already finished this fit."""
        self._joins_in_mid_step = self._is_restored = False
        self._handed_over: dict[str, Any] | None = None
        bar = trainer.progress_bar_callback
        self._bar = bar if getattr(bar, "is_enabled", False) else None
        # The newest checkpoint is known only once the workers have met, and a joiner's state comes from no file.
        patch(undo, trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore_newest)
        patch(undo, trainer._checkpoint_connector, "restore_training_state", self._restore_or_join)
        undo.callback(self._end)

    def before_training(self) -> None:
        """Describe the job once its state is restored. A trial run, as for finding the rate, comes before that."""
        if self._is_restored:
            self._is_restored = False
            self._describe_job()

    def before_draw(self, epoch: Epoch) -> None:
        if self._handed_over is not None:
            heal.restore_counts(self._engine.data, self._handed_over["replica"])
            self._trainer.fit_loop._last_train_dl_reload_epoch = self._handed_over["reloaded_in"]
            self._handed_over, self._joins_in_mid_step = None, epoch.is_catching_up
            self._job.set_detached(False)
        self._recovery.listen()
        if epoch.catch_up is not None and epoch.catch_up.is_running:
            epoch.catch_up.rewind_random()
            if not self._recovery.find_readers(epoch.catch_up):
                self._stop()
        elif ADMIT in self._engine.signals.agreed and self._is_between_windows():
            self._recovery.admit()
        self._show_bar()

    def before_hooks(self) -> None:
        """Detach a worker that joins in mid-step, as the others have already run this batch's first hooks."""
        if self._joins_in_mid_step:
            self._job.set_detached(True)

    def before_step(self) -> None:
        if self._joins_in_mid_step:
            self._joins_in_mid_step = False
            self._job.set_detached(False)

    def _show_bar(self) -> None:
        trainer, bar = self._trainer, self._bar
        if bar is not None and trainer.is_global_zero and not bar.is_enabled:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _is_between_windows(self) -> bool:
        ready = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        return bool(ready % self._trainer.accumulate_grad_batches == 0)

    def _restore_newest(self, original: Callable[..., None], path: Any = None, *args: Any) -> None:
        if not self._job.has_state:
            path = None
        elif folder := self._job.runs.take_resume_folder():
            given = [Path(path)] if path and "://" not in str(path) else []
            path = newest_checkpoint(self._engine.comm, folder, "optimizer_states", given, *args[:1]) or path
        original(path, *args)
        loaded = self._trainer._checkpoint_connector._loaded_checkpoint if self._job.has_state else {}
        self._engine.data.plan.agree_on(loaded.get(schema.KEY, {}).get("plan"), self._trainer.accumulate_grad_batches)

    def _restore_or_join(self, original: Callable[[], None]) -> None:
        """Restore the state, or heal a joiner, which stays detached: the others have passed its hooks' collectives."""
        trainer, job, connector = self._trainer, self._job, self._trainer._checkpoint_connector
        if not job.has_state:
            job.fetch_setup_answers()
        is_past = job.setup_answers.has_unused(START)
        job.setup_answers.is_paused = True
        if job.has_state:
            self._is_restored = True
            return original()
        self._undo.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
        trainer.num_sanity_val_steps, self.is_past = 0, is_past
        if is_past:
            return None
        trainer.fit_loop.setup_data()
        self._describe_job()
        checkpoint = self._recovery.enter()
        self._handed_over = saved = checkpoint.pop(FOR_JOINER) | {"replica": checkpoint.pop("replica")}
        job.setup_answers.forget_loaded()
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        for callback in trainer.callbacks:
            if isinstance(callback, module_beside(trainer, "callbacks").BaseFinetuning):
                callback.on_fit_start(trainer, trainer.lightning_module)  # It restores the parameter groups there.
        original()
        self._recovery.heal(saved["replica"])
        trainer.should_stop = saved["should_stop"]
        for callback, attributes in zip(trainer.checkpoint_callbacks, saved["callbacks"], strict=True):
            vars(callback).update({name: attributes[name] for name in CHECKPOINT_ATTRIBUTES if name in attributes})
        return None

    def _describe_job(self) -> None:
        """Record what a joiner must match, and the folders that the job writes to."""
        self._recovery.describe_job(self._trainer.lightning_module.hparams)
        folders = (getattr(each, "dirpath", None) for each in self._trainer.checkpoint_callbacks)
        self._job.claims.folders += [str(each) for each in folders if each]

    def _end(self) -> None:
        self._job.setup_answers.is_paused = False
        if self._bar is not None and self._trainer.is_global_zero:
            self._bar.enable()
