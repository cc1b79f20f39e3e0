"""A Trainer's checkpoint that one worker makes without the others."""

from typing import Any

from lightning_distrain.strategies.internals.feed import TrainingFeed
from lightning_distrain.strategies.internals.names import module_beside
from lightning_distrain.strategies.internals.resume import LoopPoint
from lightning_distrain.training import state, worker_state
from lightning_distrain.training.replica import Replica


class TrainerCheckpoints:
    def __init__(self, trainer: Any, replica: Replica, feed: TrainingFeed, point: LoopPoint) -> None:
        self._trainer, self._replica, self._feed, self._point = trainer, replica, feed, point

    @property
    def folder(self) -> str:
        """Where the job writes a checkpoint that the user has not asked for."""
        usual = getattr(self._trainer.checkpoint_callback, "dirpath", None) or self._trainer.default_root_dir
        return self._replica.config.recovery.folder or str(usual)

    def capture(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return checkpoint | self._ours()

    def keep_copies(self, path: object, checkpoint: dict[str, Any]) -> None:
        """Every worker must call it, with its own version of the checkpoint that worker 0 has written."""
        if (keeper := self._replica.keeper) is not None and "optimizer_states" in checkpoint:
            keeper.checkpoints.keep_copies(path, checkpoint, "optimizer_states", lambda: self._alone(checkpoint))

    def rescue(self) -> None:
        trainer, keeper = self._trainer, self._replica.keeper
        if keeper is None:
            return
        if self._point.is_validating and not keeper.checkpoints.has_trained_weights:
            for callback in trainer.callbacks:
                if isinstance(callback, module_beside(trainer, "callbacks").WeightAveraging):
                    callback.on_validation_epoch_end(trainer, trainer.lightning_module)  # It swaps the weights back.
        if not self._point.is_validating or keeper.checkpoints.has_trained_weights:
            keeper.checkpoints.rescue(self.folder, self.capture)

    def _alone(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Worker 0's version has all workers' held gradients, whose batches this one is to train on again."""
        optimizers = [
            each | {state.KEY: state.without_workers(each[state.KEY])} for each in checkpoint["optimizer_states"]
        ]
        return checkpoint | {"optimizer_states": optimizers} | self._ours()

    def _ours(self) -> dict[str, Any]:
        epoch, progress = self._feed.epoch, self._trainer.fit_loop.epoch_loop.batch_progress.current
        data = self._feed.place(is_for_joiner=False)
        owing = (data["place"] or {}).get("catch_up") or {}
        is_open = bool(owing.get("unshared") or owing.get("is_running"))
        is_unbegun = self._point.is_in_batch and epoch is not None and progress.completed == epoch.position
        point = self._point.between_batches() if is_open or is_unbegun else self._point.state()
        return {state.KEY: worker_state.save_alone(self._replica, data=data, loop=point)}
