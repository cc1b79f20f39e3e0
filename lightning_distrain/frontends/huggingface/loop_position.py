"""Brings a joiner's Accelerate loop to the place of the others, if the script does not keep its epoch itself."""

from collections.abc import Iterator
from typing import Any

from lightning_distrain.comm.signals import STOP
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.huggingface.training_loader import TrainingLoader
from lightning_distrain.recovery.loop import restore_loop

_NO_FOUNDER = (
    "Training cannot go on: all workers that ran the loop from its start are lost, and with them the loop's own "
    "counters. To outlive them, give those counters to accelerator.restore(state)."
)


class LoopPosition:
    """Without a call of ``restore``, a joiner passes through the epochs that are over with one batch and no step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._own_state: dict[str, Any] | None = None
        """The state that is kept for a script that keeps none."""

    def restore(self, state: dict[str, Any], prepared: dict[str, Any]) -> bool:
        if isinstance(state, dict) and self._engine.loop is not None:
            state.update(prepared)
        return restore_loop(self._engine.loop, state)

    def batches(self, loader: TrainingLoader, prepared: dict[str, Any]) -> Iterator[Any]:
        """Yield the batches of a training pass."""
        loop, recovery = self._engine.loop, self._engine.recovery
        # A job that resumes from a folder has no worker that knows the counters, so it is told to call `restore`.
        if loop is not None and loop.progress.state is None and self._engine.config.recovery.folder is None:
            self._own_state = {"epoch": 0}
            self.restore(self._own_state, prepared)
        if self._own_state is None or recovery is None:
            yield from loader
            return
        if recovery.job.is_detached and loader.next_epoch < (loader.saved_epoch or 0):
            loader.next_epoch += 1
            yield loader.any_batch()
            return
        self._own_state["epoch"] = loader.next_epoch
        for batch in loader:
            yield batch
            if (view := recovery.job.settled) is not None and not view.founders and recovery.job.ending is None:
                recovery.job.end_training(_NO_FOUNDER)
                self._engine.signals.agree([STOP])
