"""Resumes the fit loop from exactly the point at which a checkpoint was saved.

Lightning infers that point from its counters. Depending on the hook that saved and on ``max_steps``, it skips the rest
of an epoch, a validation or a step of ``ReduceLROnPlateau``. So the point is recorded, and what followed it is run.
"""

from collections.abc import Callable
from typing import Any

from lightning_distrain.frontends.lightning.patches.names import module_beside

# In the order in which a run passes them.
_BATCH_END = "batch_end"
_VALIDATED = "validated"
_BETWEEN_BATCHES = "between_batches"
_EPOCH_HOOKS = "epoch_hooks"
_BETWEEN_EPOCHS = "between_epochs"


class LoopPoint:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch: int | None = None
        self._phase = _BETWEEN_EPOCHS
        self._loaded: dict[str, Any] | None = None
        self.is_in_batch = self.is_validating = False
        """Whether the fit is inside a batch, or a validation. Each stays True if an exception ends the fit there."""

    @property
    def is_resuming(self) -> bool:
        return self._loaded is not None

    def state(self) -> dict[str, Any]:
        # A validation that is cut short ends as a sanity check, also on a worker that had finished its own share.
        phase = _BATCH_END if self._phase == _VALIDATED and self._trainer.sanity_checking else self._phase
        return self._loaded or {"epoch": self._epoch, "phase": phase, "metrics": self._metrics()}

    def between_batches(self) -> dict[str, Any]:
        return {"epoch": self._trainer.current_epoch, "phase": _BETWEEN_BATCHES, "metrics": self._metrics()}

    def load(self, saved: dict[str, Any]) -> bool:
        """Correct the counters that Lightning has restored, and return whether the saved epoch is entered again."""
        if saved["epoch"] is None:
            return False
        self._loaded, self._epoch, self._phase = saved, saved["epoch"], saved["phase"]
        loop = self._trainer.fit_loop
        for progress in (loop.epoch_progress.current, loop.epoch_progress.total):
            progress.ready = progress.started = saved["epoch"] + 1
            progress.processed = progress.completed = saved["epoch"] + (not self._is_inside_epoch)
        batches = loop.epoch_loop.batch_progress.total
        batches.started = batches.processed = batches.completed = batches.ready
        return self._is_inside_epoch

    @property
    def _is_inside_epoch(self) -> bool:
        return self._phase not in (_EPOCH_HOOKS, _BETWEEN_EPOCHS)

    def _metrics(self) -> dict[str, Any]:
        """Return the callback metrics, bypassing the ``callback_metrics`` property, which may start a reduction."""
        return {name: value.detach().cpu() for name, value in self._trainer._logger_connector._callback_metrics.items()}

    def advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._epoch, self._phase, self.is_in_batch = self._trainer.current_epoch, _BATCH_END, True
        try:
            original(fetcher)
        except StopIteration:
            self.is_in_batch = False
            raise
        self.is_in_batch = False

    def end_validation(self) -> None:
        if self._phase == _BATCH_END and not self._trainer.sanity_checking:
            self._phase = _VALIDATED

    def end_batch(self) -> None:
        self._phase = _BETWEEN_BATCHES

    def end_epoch(self, original: Callable[[], None]) -> None:
        trainer = self._trainer
        is_stopping = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
        if is_stopping and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            original()  # Lightning ends the epoch, but its remaining batches are still to come.
            return
        self._phase = _EPOCH_HOOKS
        original()
        self._phase = _BETWEEN_EPOCHS

    def reset_fit(self, original: Callable[[], None]) -> None:
        if self._loaded is None:
            original()
            return
        trainer, loop = self._trainer, self._trainer.fit_loop
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()  # Clears the flags of Lightning's own restart.
        original()
        metrics = {name: value.to(trainer.strategy.root_device) for name, value in self._loaded["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        if self._is_inside_epoch:
            loop._restart_stage = module_beside(trainer, "loops.fit_loop").RestartStage.RESTARTED_MID_EPOCH
            return
        if self._phase == _EPOCH_HOOKS and loop.epoch_loop.batch_progress.is_last_batch:
            loop.epoch_progress.current.completed -= 1
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop.epoch_progress.current.completed += 1
        self._loaded, self._phase = None, _BETWEEN_EPOCHS

    def finish_loaded_batch(self, fetcher: Any, is_repeated: bool) -> None:
        """Run the validation and the schedulers that were to follow the checkpoint's batch, unless it is repeated."""
        loaded, self._loaded = self._loaded, None
        if loaded is not None and self._phase != _BETWEEN_BATCHES and not is_repeated:
            loop = self._trainer.fit_loop.epoch_loop
            loop._skip_next_val = self._phase == _VALIDATED
            loop.on_advance_end(fetcher)
