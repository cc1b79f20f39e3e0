"""``DistributedDataParallel``: one module's replicas, kept in step, for a plain torch loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.comm.fault_tolerant import evict
from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine.engine import Engine
from lightning_distrain.engine.split_engine import engine_for
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.frontends import process
from lightning_distrain.frontends.plain.executor import ParallelExecutor
from lightning_distrain.frontends.plain.loader import WorkerLoader
from lightning_distrain.frontends.shared import FrontEnd
from lightning_distrain.patching import replace_method
from lightning_distrain.recovery.loop import restore_loop
from lightning_distrain.replica.optimizer_methods import move_state_to_parameters

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class ReplicatedModule(nn.Module):
    """Runs ``module``, so that a backward pass from its output is synchronised."""

    _engine: Engine | None = None
    _forwards_itself = False
    """Whether the module's own ``forward`` has been made to do that."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        super().__init__()
        self.module = module
        self._engine = engine
        engine.replica.add_module(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine is None or self._forwards_itself:
            return self.module(*args, **kwargs)
        return self._engine.forward(self.module, self.module, args, kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside add up locally, and are exchanged with the next one outside."""
        return self._training_engine().no_sync(self.module)

    def _training_engine(self) -> Engine:
        if self._engine is None:
            raise ConfigurationError("This is a copy of a DistributedDataParallel, and is not part of the job.")
        return self._engine

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an average of the weights, is an ordinary module."""
        return {**super().__getstate__(), "_engine": None, "executor": None, "_loaders": []}


class DistributedDataParallel(ReplicatedModule, FrontEnd):
    """Keeps the replicas of ``module`` in step.

    It joins the job as ``ParallelExecutor`` does, moves the module to this worker's device, and gives every worker the
    weights of worker 0. After ``backward(loss)`` or a plain ``loss.backward()``, each ``.grad`` is the weighted mean
    over the workers. If the exchange fails, the call raises and no weight, residual or counter has changed.
    """

    def __init__(self, module: nn.Module, config: DistributedConfig | Mapping[str, Any] | None = None) -> None:
        executor = ParallelExecutor(config)
        if executor.config.model_parallel.distributed_checkpoint:
            raise ConfigurationError(
                "model_parallel.distributed_checkpoint is for Trainer and Fabric: a plain loop writes its own files."
            )
        process.prepare(executor._comm)
        module = module.to(executor.device) if executor._comm.mesh is None else module
        super().__init__(module, engine_for(executor.config, executor._comm))
        process.check_progress_at_end(self._training_engine())
        self.executor = executor
        self.config = executor.config
        self._loaders: list[WorkerLoader] = []

    def setup_optimizer(self, optimizer: AnyOptimizer, scaler: torch.amp.GradScaler | None = None) -> AnyOptimizer:
        """Returns ``optimizer``, whose ``step`` now accumulates, clips, scales the rate and commits residuals.

        Pass the ``GradScaler``, if the loop has one.
        """
        engine = self._training_engine()
        if scaler is not None and engine.replica.scaler not in (None, scaler):
            raise ConfigurationError("All optimizers of one module must share one GradScaler.")
        engine.add_optimizer(optimizer)
        move_state_to_parameters(optimizer)
        if scaler is not None and engine.replica.scaler is None:
            engine.replica.scaler = scaler
            _route_through(scaler, engine)
        return optimizer

    def setup_dataloader(self, dataloader: Any, use_distributed_sampler: bool = True) -> WorkerLoader:
        """This worker's share of ``dataloader``. Pass False if it holds only this worker's data already."""
        self._loaders.append(WorkerLoader(dataloader, self._training_engine(), use_distributed_sampler))
        return self._loaders[-1]

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place, and keep it for joiners and checkpoints. Returns whether it was filled.

        A worker that joins gets it from a live one. Otherwise it comes from the checkpoint under
        ``recovery.resume_folder`` that has the most steps, if there is one. Call it once everything is set up.
        """
        return restore_loop(self._training_engine().loop, state)

    def backward(self, loss: Tensor, **kwargs: Any) -> dict[str, Tensor] | None:
        """Returns the averaged gradients by name (the ``.grad`` tensors themselves), or None while accumulating."""
        self._training_engine().data.weights.note_loss(loss)
        if not self._training_engine().backward(lambda: loss.backward(**kwargs)):
            return None
        return {name: entry.grad for name, entry in self.module.named_parameters() if entry.grad is not None}

    def handle_failure(self, rank: int) -> None:
        """Evicts that worker. It needs ``min_workers``, and any one worker may call it."""
        evict(self._training_engine().comm, rank)

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """``model_parallel.loss`` of a pipelined module on this batch, on every stage. Run backward on it as usual."""
        return self._training_engine().pipeline_loss(inputs, targets)

    def whole_state_dict(self) -> dict[str, Any]:
        """The module's, as one process would have it. Every worker must call it. Save worker 0's result."""
        engine = self._training_engine()
        engine.replica.swap_in_averaged()
        return engine.comm.job.retry_on_reconfigure(lambda: engine.states.joined(self.module.state_dict()))

    def training_state(self) -> dict[str, Any]:
        """What a resume needs besides the weights: the optimizers, residuals, loaders' places and random generators.

        Every worker must call it. Save worker 0's result: only that one is whole.
        """
        engine = self._training_engine()

        def collect() -> dict[str, Any]:
            saved = engine.saved_state.own_entry()
            saved["optimizers"] = [
                engine.states.with_ours(each, each.state_dict()) for each in engine.replica.optimizer_steps
            ]
            return engine.states.joined(saved | {"loaders": [loader.state_dict() for loader in self._loaders]})

        return engine.comm.job.retry_on_reconfigure(collect)

    def load_training_state(self, state_dict: dict[str, Any]) -> None:
        """On every worker, after the same optimizers and loaders have been set up in the same order."""
        engine, saved = self._training_engine(), state_dict
        schema.check_format(saved)
        # Only the counts, because each worker may load what its own `training_state` gave it.
        counts = [each[schema.KEY]["updates"] for each in saved["optimizers"]]
        schema.check_same_checkpoint(engine.comm, f"a state after {counts} updates")
        parts: dict[str, list[Any]] = {"optimizers": list(engine.replica.optimizer_steps), "loaders": self._loaders}
        for kind, owners in parts.items():
            if len(saved[kind]) != len(owners):
                raise CheckpointError(
                    f"The state has {len(saved[kind])} {kind}, but {len(owners)} have been set up.", on_all_workers=True
                )
        for kind, owners in parts.items():
            for owner, part in zip(owners, saved[kind], strict=True):
                owner.load_state_dict(part)
        engine.replica.refresh()
        engine.saved_state.restore_random(saved)


def _route_through(scaler: torch.amp.GradScaler, engine: Engine) -> None:
    """A held micro-batch must not reach the scaler: it would judge this worker's own gradients."""
    reached = False

    def step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        def scaler_step() -> Any:
            nonlocal reached
            reached = True
            return original(optimizer, *args, **kwargs)

        return (
            engine.scaled_step(optimizer, scaler_step, None)
            if optimizer in engine.replica.optimizer_steps
            else scaler_step()
        )

    def update(original: Callable[..., None], new_scale: Any = None) -> None:
        nonlocal reached
        original(new_scale if reached or new_scale is not None else scaler.get_scale())
        reached = False

    def unscale(original: Callable[..., None], optimizer: Optimizer) -> None:
        if (own := engine.replica.optimizer_steps.get(optimizer)) is not None and own.group.is_due:
            own.ensure_averaged()
        original(optimizer)

    replace_method(scaler, "unscale_", unscale)
    replace_method(scaler, "step", step)
    replace_method(scaler, "update", update)
