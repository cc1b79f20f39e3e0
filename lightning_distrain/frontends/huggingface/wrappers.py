"""What ``accelerator.prepare`` returns for a model, an optimizer and a scheduler."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer

from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.plain.data_parallel import ReplicatedModule


class PreparedModel(ReplicatedModule):
    """Attributes that it lacks, such as ``config`` and ``generate``, are the model's."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)


class PreparedOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False, scaler=engine.replica.scaler)
        self._engine, self._update = engine, engine.replica.optimizer_steps[optimizer]

    @property
    def step_was_skipped(self) -> bool:
        return not self._update.did_update

    def step(self, closure: Any = None) -> None:
        if self._engine.comm.job.is_detached:
            self.gradient_state._set_sync_gradients(False)
        super().step(closure)
        if self._update.group.is_deferred:
            # The step waits for a lost worker's batches, so the loop must not count it.
            self.gradient_state._set_sync_gradients(False)


class PreparedScheduler(AcceleratedScheduler):
    """As under Accelerate, it moves once for each worker in a step. That number stays when workers come and go."""

    def __init__(self, stock: AcceleratedScheduler, workers: int) -> None:
        super().__init__(stock.scheduler, stock.optimizers, stock.step_with_optimizer, split_batches=True)
        self._moves = 1 if stock.split_batches else workers

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_due = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self._moves if is_due else 1):
            # OneCycleLR raises after its last step.
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
