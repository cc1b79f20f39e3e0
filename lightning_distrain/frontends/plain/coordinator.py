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
    """A helper that runs the backward pass and the optimizer's step of a hand-written loop on several workers.

    Compute the loss with ``module`` as usual, and pass it to ``training_step``. The trainer joins the job, or starts
    its workers, by making a ``DistributedDataParallel``. That is its ``model``, for loaders and checkpoints.

    Args:
        module: The model, not yet wrapped. Its ``forward`` is wrapped in place.
        optimizer: The one optimizer of the module's parameters. It cannot be LBFGS.
        config: A ``DistributedConfig`` or a mapping of its fields. None means the defaults.
        scaler: The loop's ``GradScaler``, if it has one.

    Raises:
        ValueError: If ``module`` or ``optimizer`` is not as described above, or if a setting is invalid.
        RuntimeError: If the workers cannot communicate, or if their models differ.

    Example:
        .. code-block:: python

            optimizer = torch.optim.Adam(network.parameters())
            trainer = DistributedTrainer(network, optimizer, DistributedConfig(num_workers=2, backend="cpu"))
            for inputs, targets in trainer.model.setup_dataloader(dataloader):
                trainer.training_step(nn.functional.cross_entropy(network(inputs), targets))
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
        """Run backward, average the gradients, step the optimizer and zero the gradients.

        Args:
            loss: The loss of this worker's batch. With None, this worker skips its batch.

        Returns:
            Whether the weights changed. They do not while gradients accumulate, nor for a gradient that is not finite.

        Raises:
            TypeError: If ``loss`` is neither a tensor of one element nor None.
            RuntimeError: If the exchange of gradients fails.
        """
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
        """Return the loss to pass to ``training_step``, as ``DistributedDataParallel.pipeline_loss`` computes it."""
        return self.model.pipeline_loss(inputs, targets)

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place and return whether it was filled, as ``DistributedDataParallel.restore`` does."""
        return self.model.restore(state)

    def barrier_sync(self) -> None:
        """Wait until every worker has called it."""
        self.executor.barrier()

    def get_gpu_count(self) -> int:
        """Return how many of the job's workers train on a GPU."""
        return self.executor.world_size if self.executor.device.type != "cpu" else 0

    def handle_failure(self, rank: int) -> None:
        """Evict the worker with this ``rank`` from the job. Any one worker may call it.

        Raises:
            ValueError: If ``min_workers`` is not set, or if no worker has this rank.
        """
        self.model.handle_failure(rank)


class _Forward:
    """A replacement for a module's ``forward`` that goes through the engine, as the loop calls the module directly."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self.__wrapped__: Callable[..., Any] = module.forward
        self._module, self._engine = module, engine

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.forward(self._module, self.__wrapped__, args, kwargs)

    @property
    def __code__(self) -> CodeType:
        """The original ``forward``'s code, which ``torch.export`` reads."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the module, such as an average of the weights, its ordinary ``forward``."""
        return getattr, (self._module, "forward")
