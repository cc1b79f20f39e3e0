"""``DistributedDataParallel``: data-parallel training in a plain torch loop."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema, worker_files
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
    """A wrapper that runs ``module`` so that a backward pass from its output averages the gradients."""

    _engine: Engine | None = None
    _forwards_itself = False
    """Whether the module's own ``forward`` already goes through the engine, as under ``DistributedTrainer``."""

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
        """Return a context in which gradients add up locally. The next backward pass outside it averages them."""
        return self._training_engine().no_sync(self.module)

    def _training_engine(self) -> Engine:
        if self._engine is None:
            raise ConfigurationError("This is a copy of a DistributedDataParallel, and is not part of the job.")
        return self._engine

    def _engine_if_started(self) -> Engine | None:
        return self._training_engine()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the job's objects, so that a copy, such as an average of the weights, is an ordinary module."""
        return {**super().__getstate__(), "_engine": None, "executor": None, "_loaders": []}


class DistributedDataParallel(ReplicatedModule, FrontEnd):
    """A wrapper that trains ``module`` on several workers in a plain torch loop.

    It joins the job as ``ParallelExecutor`` does, moves the module to this worker's device, and gives every worker the
    weights of worker 0. After ``backward(loss)`` or a plain ``loss.backward()``, each ``.grad`` is the weighted mean
    over the workers. If the exchange fails for good, the call raises and no weight, residual or counter has changed.

    Args:
        module: The model. For several networks, pass one ``nn.ModuleDict``.
        config: A ``DistributedConfig`` or a mapping of its fields. None means the defaults.

    Raises:
        ValueError: If a setting is invalid, contradicts the launcher, or differs between workers. An option whose
            optimizer or loader was not set up is refused at the first backward pass.
        RuntimeError: If the workers cannot communicate, or if their models differ.

    Example:
        .. code-block:: python

            model = DistributedDataParallel(network, DistributedConfig(num_workers=2, backend="cpu"))
            optimizer = model.setup_optimizer(torch.optim.AdamW(model.parameters()))
            for batch, labels in model.setup_dataloader(dataloader):  # On GPUs, move them to model.executor.device.
                optimizer.zero_grad()
                model.backward(nn.functional.cross_entropy(model(batch), labels))
                optimizer.step()
    """

    def __init__(self, module: nn.Module, config: DistributedConfig | Mapping[str, Any] | None = None) -> None:
        executor = ParallelExecutor(config)
        if executor.config.model_parallel.distributed_checkpoint:
            raise ConfigurationError(
                "model_parallel.distributed_checkpoint is for Trainer and Fabric: a plain loop writes its own files."
            )
        process.prepare(executor._comm, executor.config)
        module = module.to(executor.device) if executor._comm.mesh is None else module
        super().__init__(module, engine_for(executor.config, executor._comm))
        process.check_progress_at_end(self._training_engine())
        self.executor = executor
        self.config = executor.config
        self._loaders: list[WorkerLoader] = []

    def setup_optimizer(self, optimizer: AnyOptimizer, scaler: torch.amp.GradScaler | None = None) -> AnyOptimizer:
        """Make the optimizer's ``step`` accumulate, clip, scale the rate and commit compression residuals.

        Args:
            optimizer: The optimizer, which is changed in place and returned.
            scaler: The loop's ``GradScaler``, if it has one.

        Raises:
            ValueError: If the optimizer has been set up already, if its settings differ between workers, or if another
                optimizer was set up with a different ``scaler``.
        """
        set_up_optimizer(self._training_engine(), optimizer, scaler)
        return optimizer

    def setup_dataloader(self, dataloader: Any, use_distributed_sampler: bool = True) -> WorkerLoader:
        """Return a loader over this worker's share of ``dataloader``. Each pass is a new epoch, without ``set_epoch``.

        Pass ``use_distributed_sampler=False`` if ``dataloader`` already holds only this worker's data.
        """
        self._loaders.append(WorkerLoader(dataloader, self._training_engine(), use_distributed_sampler))
        return self._loaders[-1]

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place, keep it for joiners and checkpoints, and return whether it was filled.

        A worker that joins gets it from a live one. Otherwise it comes from the checkpoint under
        ``recovery.resume_folder`` that has the most steps, if there is one. Call it once everything is set up.

        Args:
            state: The loop's objects and counters by name, such as ``{"model": model, "epoch": 0}``.

        Raises:
            ValueError: If ``state`` is not a dictionary.
            RuntimeError: If the saved state has another number of modules or optimizers.
        """
        return restore_loop(self._training_engine().loop, state)

    def backward(self, loss: Tensor, **kwargs: Any) -> dict[str, Tensor] | None:
        """Run ``loss.backward(**kwargs)``, and return the averaged gradients by name, or None while accumulating.

        The gradients are the ``.grad`` tensors themselves. It raises ``RuntimeError`` if the exchange fails.
        """
        self._training_engine().data.weights.note_loss(loss)
        if not self._training_engine().backward(lambda: loss.backward(**kwargs)):
            return None
        return {name: entry.grad for name, entry in self.module.named_parameters() if entry.grad is not None}

    def handle_failure(self, rank: int) -> None:
        """Evict the worker with this ``rank`` from the job. Any one worker may call it.

        Raises:
            ValueError: If ``min_workers`` is not set, or if no worker has this rank.
        """
        evict(self._training_engine().comm, rank)

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """Return ``model_parallel.loss`` of the pipelined module on every stage. Run backward on it as usual.

        A tuple, list or mapping of ``inputs`` is unpacked into the module's arguments. It raises ``ValueError`` if the
        module is not a pipeline.
        """
        return self._training_engine().pipeline_loss(inputs, targets)

    def whole_state_dict(self) -> dict[str, Any]:
        """Return the module's ``state_dict`` as one process would have it.

        Every worker must call it. Save worker 0's result.
        """
        engine = self._training_engine()
        engine.replica.swap_in_averaged()
        return engine.comm.job.retry_on_reconfigure(lambda: engine.states.joined(self.module.state_dict()))

    def training_state(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Return what a resume needs besides the weights: optimizers, residuals, loaders' places and random generators.

        Every worker must call it. Save worker 0's result: only that one is whole.

        Args:
            path: The file in which worker 0 will save the result. Under local steps, a worker of another host that is
                given it keeps its large state beside that path on its own disk, instead of sending it.
        """
        engine, file = self._training_engine(), None if path is None else Path(path)

        def collect() -> dict[str, Any]:
            if file is not None:
                worker_files.keep_latest_save(file)  # That one stays, as this save may never be written.
            saved = engine.saved_state.own_entry()
            saved["optimizers"] = [
                engine.states.with_ours(each, each.state_dict(), file) for each in engine.replica.optimizer_steps
            ]
            return engine.states.joined(saved | {"loaders": [loader.state_dict() for loader in self._loaders]})

        return engine.comm.job.retry_on_reconfigure(collect)

    def load_training_state(self, state_dict: dict[str, Any], path: str | os.PathLike[str] | None = None) -> None:
        """Load a result of ``training_state``. Every worker must call it.

        First set up the same optimizers and loaders as when it was saved, in the same order.

        Args:
            state_dict: The saved result.
            path: The file that it is from, if that has been moved together with the workers' files.

        Raises:
            RuntimeError: If the state has an unknown format or another number of optimizers or loaders, or if the
                workers load states from different steps.
        """
        engine, saved = self._training_engine(), state_dict
        schema.check_format(saved)
        # Compare only the counts, because each worker may load its own result of `training_state`.
        counts = [each[schema.KEY]["updates"] for each in saved["optimizers"]]
        schema.check_same_checkpoint(engine.comm, f"a state after {counts} updates")
        parts: dict[str, list[Any]] = {"optimizers": list(engine.replica.optimizer_steps), "loaders": self._loaders}
        for kind, owners in parts.items():
            if len(saved[kind]) != len(owners):
                raise CheckpointError(
                    f"The state has {len(saved[kind])} {kind}, but {len(owners)} have been set up.", on_all_workers=True
                )
        if path is not None:
            worker_files.look_beside(Path(path), saved["optimizers"])
        for kind, owners in parts.items():
            for owner, part in zip(owners, saved[kind], strict=True):
                owner.load_state_dict(part)
        engine.replica.refresh()
        engine.saved_state.restore_random(saved)


def set_up_optimizer(engine: Engine, optimizer: Optimizer, scaler: torch.amp.GradScaler | None) -> None:
    """Make the steps of the optimizer, and of the loop's scaler, go through the engine."""
    if scaler is not None and engine.replica.scaler not in (None, scaler):
        raise ConfigurationError("All optimizers of one module must share one GradScaler.")
    engine.add_optimizer(optimizer)
    move_state_to_parameters(optimizer)
    if scaler is not None and engine.replica.scaler is None:
        engine.replica.scaler = scaler
        _route_through(scaler, engine)


def _route_through(scaler: torch.amp.GradScaler, engine: Engine) -> None:
    """Patch the scaler to skip micro-batches that only accumulate, as it would check gradients not yet averaged."""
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
