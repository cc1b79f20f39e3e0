"""``DistributedTrainer``: the coordinator of a hand-written loop."""

from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends.plain.data_parallel import DistributedDataParallel
from lightning_distrain.frontends.shared import Observed


class DistributedTrainer(Observed):
    """Compute a loss with ``module`` as ever, and pass it to ``training_step``.

    It joins the job, or starts its workers, as ``DistributedDataParallel`` does. ``model`` is that wrapper, for loaders
    and checkpoints.
    """

    _engine: Engine

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        config: DistributedConfig | Mapping[str, Any] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        for name, value, kind in (("module", module, nn.Module), ("optimizer", optimizer, Optimizer)):
            if not isinstance(value, kind):
                raise ConfigurationError(f"{name} must be a torch {kind.__name__}, got {type(value).__name__}.")
        if isinstance(module, DistributedDataParallel) or isinstance(module.forward, _Forward):
            raise ConfigurationError("This module is being kept in step already. Pass one that is not wrapped.")
        if isinstance(optimizer, LBFGS):
            raise ConfigurationError("LBFGS needs a closure, so use it with DistributedDataParallel.")
        if set(module.parameters()).isdisjoint(each for group in optimizer.param_groups for each in group["params"]):
            raise ConfigurationError("The optimizer has none of this module's parameters.")
        self.model = DistributedDataParallel(module, config)
        self.config, self.executor = self.model.config, self.model.executor
        self._optimizer, self._scaler = self.model.setup_optimizer(optimizer, scaler), scaler
        self._engine = self.model._training_engine()
        module.forward = _Forward(module, self._engine)
        self.model._forwards_itself = True

    def training_step(self, loss: Tensor | None) -> bool:
        """Backward, the exchange, the optimizer's step and ``zero_grad``. Returns whether the weights changed: not
        while it accumulates, nor for a gradient that is not finite. With None, this worker skips its batch."""
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            kind = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"training_step takes the loss as a tensor of one element, or None, got {kind}.")
        scaler = self._scaler
        if loss is not None:
            self._engine.data.weights.note_loss(loss)
            self._engine.backward((loss if scaler is None else scaler.scale(loss)).backward)
        if scaler is None:
            self._optimizer.step()
        else:
            scaler.step(self._optimizer)
            scaler.update()
        self._optimizer.zero_grad()
        return self._engine.did_update

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """``model_parallel.loss`` of a pipelined module on this batch, to pass to ``training_step``."""
        return self.model.pipeline_loss(inputs, targets)

    def restore(self, state: dict[str, Any]) -> bool:
        """As ``DistributedDataParallel.restore``."""
        return self.model.restore(state)

    def barrier_sync(self) -> None:
        """Returns when every worker has called it."""
        self.executor.barrier()

    def get_gpu_count(self) -> int:
        """The job's workers that train on a GPU."""
        return self.executor.world_size if self.executor.device.type != "cpu" else 0

    def handle_failure(self, rank: int) -> None:
        """Evicts that worker. It needs ``min_workers``, and any one worker may call it."""
        self.model.handle_failure(rank)


class _Forward:
    """Takes the place of a module's ``forward``, as the loop calls the module itself."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self.__wrapped__: Callable[..., Any] = module.forward
        self._module, self._engine = module, engine

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.forward(self._module, self.__wrapped__, args, kwargs)

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads it."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as an average of the weights, has its ordinary ``forward``."""
        return getattr, (self._module, "forward")
