"""Registers a Trainer's state, so that checkpoints, each host's copies and joiners are all made from it."""

from typing import Any

from lightning_distrain.checkpoint import schema
from lightning_distrain.checkpoint.newest import progress_of
from lightning_distrain.checkpoint.registry import Scope
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.patches.feed import TrainingFeed
from lightning_distrain.frontends.lightning.patches.names import module_beside
from lightning_distrain.frontends.lightning.patches.rejoin import CHECKPOINT_ATTRIBUTES, FOR_JOINER
from lightning_distrain.frontends.lightning.patches.resume import LoopPoint
from lightning_distrain.gradients import saved_state

_NOT_HANDED_OVER = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type")


class TrainerState:
    def __init__(self, trainer: Any, engine: Engine, feed: TrainingFeed, point: LoopPoint) -> None:
        self._trainer, self._engine, self._feed, self._point = trainer, engine, feed, point
        engine.saved_state.front_end = self._lightnings
        engine.saved_state.register("data", self._data, per_worker=True)
        engine.saved_state.register("loop", self._loop, per_worker=True)

    @property
    def folder(self) -> str:
        """The folder for checkpoints that the job writes without being asked."""
        usual = getattr(self._trainer.checkpoint_callback, "dirpath", None) or self._trainer.default_root_dir
        return self._engine.config.recovery.folder or str(usual)

    def keep_copies(self, path: object, checkpoint: dict[str, Any]) -> None:
        """Give each host a copy of worker 0's checkpoint. Every worker must call it, with its own version of that."""
        if (recovery := self._engine.recovery) is None or "optimizer_states" not in checkpoint:
            return
        # Drop the workers' accumulated gradients, because a resume from a copy trains on those batches again.
        states = [
            each | {schema.KEY: saved_state.without_workers(each[schema.KEY])}
            for each in checkpoint["optimizer_states"]
        ]
        own = checkpoint | {"optimizer_states": states}
        recovery.checkpoints.keep_copies(path, progress_of(checkpoint, schema.KEY), schema.KEY, own)

    def rescue(self) -> None:
        trainer, recovery = self._trainer, self._engine.recovery
        if recovery is None:
            return
        if self._point.is_validating and not recovery.checkpoints.has_trained_weights:
            for callback in trainer.callbacks:
                if isinstance(callback, module_beside(trainer, "callbacks").WeightAveraging):
                    callback.on_validation_epoch_end(trainer, trainer.lightning_module)  # It swaps the weights back.
        if not self._point.is_validating or recovery.checkpoints.has_trained_weights:
            recovery.checkpoints.rescue(self.folder)

    def _lightnings(self, scope: Scope) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if scope is not Scope.JOINER:
            return checkpoint
        callbacks = map(vars, trainer.checkpoint_callbacks)
        more = {
            "should_stop": trainer.should_stop,
            "reloaded_in": trainer.fit_loop._last_train_dl_reload_epoch,
            "callbacks": [{name: each[name] for name in CHECKPOINT_ATTRIBUTES if name in each} for each in callbacks],
        }
        return {key: part for key, part in checkpoint.items() if key not in _NOT_HANDED_OVER} | {FOR_JOINER: more}

    def _data(self, scope: Scope) -> dict[str, Any]:
        return self._feed.state() if scope is Scope.CHECKPOINT else self._feed.place(scope is Scope.JOINER)

    def _loop(self, scope: Scope) -> dict[str, Any]:
        """Return the loop's point to save. A step whose batches are not all in the saved state is entered again."""
        epoch, progress = self._feed.epoch, self._trainer.fit_loop.epoch_loop.batch_progress.current
        is_between = scope is Scope.JOINER or (epoch is not None and epoch.is_catching_up)
        if scope is Scope.ALONE and epoch is not None:
            is_between |= bool(((self._data(scope)["place"] or {}).get("catch_up") or {}).get("unshared"))
            is_between |= self._point.is_in_batch and progress.completed == epoch.position
        return self._point.between_batches() if is_between else self._point.state()
