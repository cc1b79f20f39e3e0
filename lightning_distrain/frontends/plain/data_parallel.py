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
from lightning_distrain.engine.engine import Replica
from lightning_distrain.engine.forward import run_forward, run_pipeline
from lightning_distrain.engine.split_engine import replica_for
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.frontends import process
from lightning_distrain.frontends.observed import Observed
from lightning_distrain.frontends.plain.executor import ParallelExecutor
from lightning_distrain.frontends.plain.loader import WorkerLoader
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.patching import replace_method
from lightning_distrain.recovery.loop import restore_loop
from lightning_distrain.replica.optimizer_methods import move_state_to_parameters

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class ReplicatedModule(nn.Module):
    """Runs ``module``, so that a backward pass from its output is synchronised."""

    _forwards_itself = False
    """Whether the module's own ``forward`` has been made to do that."""

    def __init__(self, module: nn.Module, replica: Replica) -> None:
        super().__init__()
        self.module = module
        self._replica: Replica | None = replica
        replica.add_module(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._replica is None or self._forwards_itself:
            return self.module(*args, **kwargs)
        return run_forward(self._replica, self.module, self.module, args, kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside add up locally, and are exchanged with the next one outside."""
        return self._live.no_sync(self.module)

    @property
    def _live(self) -> Replica:
        if self._replica is None:
            raise ConfigurationError("This is a copy of a DistributedDataParallel, and is not part of the job.")
        return self._replica

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an average of the weights, is an ordinary module."""
        return {**super().__getstate__(), "_replica": None, "executor": None, "_loaders": []}


class DistributedDataParallel(ReplicatedModule, Observed):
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
        super().__init__(module, replica_for(executor.config, executor._comm))
        process.check_progress_at_end(self._live)
        self.executor = executor
        self.config = executor.config
        self._loaders: list[WorkerLoader] = []

    @property
    def is_stand_in_batch(self) -> bool:
        """Whether this worker has run out of data and is repeating a batch, with weight 0, to stay in step."""
        return self._live.weights.is_stand_in

    @property
    def did_update(self) -> bool:
        """Whether the last ``optimizer.step()`` changed the weights. Step a scheduler only if it did."""
        return self._live.did_update

    @property
    def job_step(self) -> float:
        """The first optimizer's updates so far. Asynchronous: their mean over the workers, to drive a scheduler by."""
        return self._live.job_step

    @property
    def staleness(self) -> Staleness | None:
        """Asynchronous: the ``mean``, ``max`` and ``limit`` of the job's pushes so far."""
        return self._live.staleness

    def setup_optimizer(self, optimizer: AnyOptimizer, scaler: torch.amp.GradScaler | None = None) -> AnyOptimizer:
        """Returns ``optimizer``, whose ``step`` now accumulates, clips, scales the rate and commits residuals.

        Pass the ``GradScaler``, if the loop has one.
        """
        replica = self._live
        if scaler is not None and replica.scaler not in (None, scaler):
            raise ConfigurationError("All optimizers of one module must share one GradScaler.")
        replica.add_optimizer(optimizer)
        move_state_to_parameters(optimizer)
        if scaler is not None and replica.scaler is None:
            replica.scaler = scaler
            _route_through(scaler, replica)
        return optimizer

    def setup_dataloader(self, dataloader: Any, use_distributed_sampler: bool = True) -> WorkerLoader:
        """This worker's share of ``dataloader``. Pass False if it holds only this worker's data already."""
        self._loaders.append(WorkerLoader(dataloader, self._live, use_distributed_sampler))
        return self._loaders[-1]

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place, and keep it for joiners and checkpoints. Returns whether it was filled.

        A worker that joins gets it from a live one. Otherwise it comes from the checkpoint under
        ``recovery.resume_folder`` that has the most steps, if there is one. Call it once everything is set up.
        """
        return restore_loop(self._live.loop, state)

    def set_batch_weight(self, weight: float | Tensor) -> None:
        """What the current micro-batch's loss is a mean over, such as a token count. The default is the batch size."""
        self._live.weights.set(weight)

    def backward(self, loss: Tensor, **kwargs: Any) -> dict[str, Tensor] | None:
        """Returns the averaged gradients by name (the ``.grad`` tensors themselves), or None while accumulating."""
        self._live.weights.note_loss(loss)
        if not self._live.backward(lambda: loss.backward(**kwargs)):
            return None
        return {name: entry.grad for name, entry in self.module.named_parameters() if entry.grad is not None}

    def sync_parameters(self) -> None:
        """Gives every worker the parameters and buffers of worker 0; under local steps, the agreed ones."""
        self._live.sync_parameters()

    def handle_failure(self, rank: int) -> None:
        """Evicts that worker. It needs ``min_workers``, and any one worker may call it."""
        evict(self._live.comm, rank)

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """``model_parallel.loss`` of a pipelined module on this batch, on every stage. Run backward on it as usual."""
        return run_pipeline(self._live, inputs, targets)

    def whole_state_dict(self) -> dict[str, Any]:
        """The module's, as one process would have it. Every worker must call it. Save worker 0's result."""
        replica = self._live
        replica.swap_in_averaged()
        return replica.comm.job.retry_on_reconfigure(lambda: replica.states.joined(self.module.state_dict()))

    def training_state(self) -> dict[str, Any]:
        """What a resume needs besides the weights: the optimizers, residuals, loaders' places and random generators.

        Every worker must call it. Save worker 0's result: only that one is whole.
        """
        replica = self._live

        def collect() -> dict[str, Any]:
            saved = replica.saved_state.own_entry()
            saved["optimizers"] = [replica.states.with_ours(each, each.state_dict()) for each in replica.updates]
            return replica.states.joined(saved | {"loaders": [loader.state_dict() for loader in self._loaders]})

        return replica.comm.job.retry_on_reconfigure(collect)

    def load_training_state(self, state_dict: dict[str, Any]) -> None:
        """On every worker, after the same optimizers and loaders have been set up in the same order."""
        replica, saved = self._live, state_dict
        schema.check_format(saved)
        # Only the counts, because each worker may load what its own `training_state` gave it.
        counts = [each[schema.KEY]["updates"] for each in saved["optimizers"]]
        schema.check_same_checkpoint(replica.comm, f"a state after {counts} updates")
        parts: dict[str, list[Any]] = {"optimizers": list(replica.updates), "loaders": self._loaders}
        for kind, owners in parts.items():
            if len(saved[kind]) != len(owners):
                raise CheckpointError(
                    f"The state has {len(saved[kind])} {kind}, but {len(owners)} have been set up.", on_all_workers=True
                )
        for kind, owners in parts.items():
            for owner, part in zip(owners, saved[kind], strict=True):
                owner.load_state_dict(part)
        replica.refresh()
        replica.saved_state.restore_random(saved)


def _route_through(scaler: torch.amp.GradScaler, replica: Replica) -> None:
    """A held micro-batch must not reach the scaler: it would judge this worker's own gradients."""
    reached = False

    def step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        def scaler_step() -> Any:
            nonlocal reached
            reached = True
            return original(optimizer, *args, **kwargs)

        return replica.scaled_step(optimizer, scaler_step, None) if optimizer in replica.updates else scaler_step()

    def update(original: Callable[..., None], new_scale: Any = None) -> None:
        nonlocal reached
        original(new_scale if reached or new_scale is not None else scaler.get_scale())
        reached = False

    def unscale(original: Callable[..., None], optimizer: Optimizer) -> None:
        if (own := replica.updates.get(optimizer)) is not None and own.group.is_due:
            own.ensure_averaged()
        original(optimizer)

    replace_method(scaler, "unscale_", unscale)
    replace_method(scaler, "step", step)
    replace_method(scaler, "update", update)
