"""``DistrainFabricStrategy``: the adapter for ``Fabric``."""

import copy
import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.fabric.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.checkpoint.compiled_keys import with_keys_of
from lightning_distrain.checkpoint.schema import KEY
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.data.loader import is_indexed
from lightning_distrain.engine.engine import Engine
from lightning_distrain.engine.split_engine import engine_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends import metrics, process
from lightning_distrain.frontends.lightning import checkpoints, reuse
from lightning_distrain.frontends.lightning.common import Keywords, StrategyCore
from lightning_distrain.frontends.lightning.patches import names
from lightning_distrain.frontends.plain.data_parallel import ReplicatedModule
from lightning_distrain.frontends.plain.loader import WorkerLoader
from lightning_distrain.local_sgd import weight_copies
from lightning_distrain.model_parallel.optimizer_step import SplitOptimizerStep
from lightning_distrain.patching import replace_method
from lightning_distrain.recovery.loop import restore_loop
from lightning_distrain.replica.optimizer_methods import move_state_to_parameters


class _NoBackwardSync:
    def no_backward_sync(self, module: ReplicatedModule, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


@reuse.follows_latest
class DistrainFabricStrategy(StrategyCore, ParallelStrategy):
    """The strategy for data-parallel training with ``Fabric``, also registered as ``"distrain"``.

    One object may be passed to several Fabrics. Each later one gets a new strategy with the same settings, and the
    object's own members, such as ``get_metrics``, are those of the Fabric that was launched last.

    Args:
        config: A ``DistributedConfig`` or a mapping of its fields. None means the defaults.
        **settings: Fields of ``DistributedConfig``, which override ``config``. One for a group, such as
            ``local_steps``, replaces the whole group.

    Raises:
        ValueError: If a setting is invalid, or later if it contradicts ``Fabric`` or the launcher.
        RuntimeError: During a run, if a collective or a checkpoint fails, or if the workers' models differ.

    Example:
        .. code-block:: python

            fabric = L.Fabric(strategy=DistrainFabricStrategy(gradient_compression=True), accelerator="cpu", devices=2)
            fabric.launch()
            model, optimizer = fabric.setup(model, optimizer)
            for batch, targets in fabric.setup_dataloaders(dataloader):
                fabric.backward(nn.functional.cross_entropy(model(batch), targets))
                optimizer.step()
                optimizer.zero_grad()
    """

    _loggers: list[Any]
    _wrappers: weakref.WeakSet[ReplicatedModule]
    _loaded_early: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]]

    def __init__(self, config: DistributedConfig | Mapping[str, Any] | None = None, **settings: Keywords) -> None:
        self._configure(config, settings)

    def _empty(self) -> None:
        super()._empty()
        self._backward_sync_control = _NoBackwardSync()  # type: ignore[assignment]

    def _outside_a_job(self) -> dict[str, Any]:
        return super()._outside_a_job() | {
            "_loggers": [],
            "_is_asked_to_shard": False,
            "_wrappers": weakref.WeakSet(),
            "_loaded_early": weakref.WeakKeyDictionary(),
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistrainFabricStrategy":
        """Return this strategy uncopied, because users copy Fabric's module wrapper, which refers to it."""
        return self

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        # Fabric reads this from that method only if asked to shard. For a stream, there is no other sign of that.
        self._is_asked_to_shard = sys._getframe(1).f_code.co_name == "_requires_distributed_sampler"
        return {"num_replicas": names.InjectedCount(self._place.data_size), "rank": self._place.data_rank}

    def setup_environment(self) -> None:
        reuse.note_run(self, trains=True)
        comm = self._connect(self._loggers)
        if self._engine is None or self._engine.comm is not comm:
            self._engine = engine_for(self.config, comm)
            self._engine.replica.scaler = getattr(self.precision, "scaler", None)
            self._observe(self._engine, lambda: self._loggers)
            process.check_progress_at_end(self._engine)

    def setup_module(self, module: nn.Module) -> ReplicatedModule:
        engine = self._training_engine()
        self._drop_abandoned_modules(engine)
        wrapper = ReplicatedModule(module, engine)
        self._wrappers.add(wrapper)
        metrics.route_metrics(module, engine.comm)
        engine.states.show_loaded_gradients()
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        engine = self._training_engine()
        engine.add_optimizer(optimizer)
        move_state_to_parameters(optimizer)
        if (saved := self._loaded_early.pop(optimizer, None)) is not None:
            engine.states.load(optimizer, saved)
            engine.states.show_loaded_gradients()
        return optimizer

    def process_dataloader(self, dataloader: Any) -> Any:
        original, seed = names.without_injected_sampler(dataloader)
        shard = original is not dataloader or (self._is_asked_to_shard and not is_indexed(dataloader))
        self._is_asked_to_shard = False
        return WorkerLoader(original, self._training_engine(), shard, seed, heed_set_epoch=False)

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place, keep it for joiners and checkpoints, and return whether it was filled.

        A worker that joins gets it from a live one. Otherwise it comes from the checkpoint under
        ``recovery.resume_folder`` that has the most steps, if there is one. Call it once everything is set up.

        Args:
            state: The loop's objects and counters by name, as for ``fabric.save``.

        Raises:
            ValueError: If ``state`` is not a dictionary, or if ``fabric.launch()`` has not been called.
            RuntimeError: If the saved state has another number of modules or optimizers.
        """
        return restore_loop(self._training_engine().loop, state)

    def module_to_device(self, module: nn.Module) -> None:
        if not self._splits:  # Of a split model, setup_module moves only this worker's part.
            module.to(self.root_device)

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build a model that is to be split on the CPU, or with ``empty_init`` on the meta device."""
        with ExitStack() as stack:
            if self._splits:
                stack.enter_context(torch.device("meta" if empty_init else "cpu"))
                stack.enter_context(self.precision.module_init_context())
            else:
                stack.enter_context(super().module_init_context(empty_init))
            yield

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """Return ``model_parallel.loss`` of the pipelined model on every stage. Run backward on it as usual.

        A tuple, list or mapping of ``inputs`` is unpacked into the model's arguments. It raises ``ValueError`` if the
        model is not a pipeline.
        """
        inputs, targets = self.precision.convert_input((inputs, targets))
        with self.precision.forward_context():
            return self._training_engine().pipeline_loss(inputs, targets)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        step = partial(super().optimizer_step, optimizer, **kwargs)
        return self._training_engine().scaled_step(optimizer, step, kwargs.get("closure"))

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if not self._may_clip(optimizer, f"max_norm={float(max_norm):.7g}, norm_type={float(norm_type):g}"):
            return torch.zeros((), device=self.root_device)
        if isinstance(update := self._training_engine().replica.optimizer_steps.get(optimizer), SplitOptimizerStep):
            norm = update.clip_norm(max_norm, float(norm_type)) or 0.0
            if error_if_nonfinite and not math.isfinite(norm):
                raise RuntimeError(f"The gradient's norm is {norm}. To go on, pass error_if_nonfinite=False.")
            return torch.tensor(norm, device=self.root_device)
        return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if not self._may_clip(optimizer, f"clip_val={float(clip_val):.7g}"):
            return
        if isinstance(update := self._training_engine().replica.optimizer_steps.get(optimizer), SplitOptimizerStep):
            update.clip_values(clip_val)
        else:
            super().clip_gradients_value(module, optimizer, clip_val)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._collectives.reduce(tensor, group, reduce_op)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        module = _unwrapped(module)
        super().load_module_state_dict(module, with_keys_of(module, state_dict), strict)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: dict[str, Any] | None = None
    ) -> None:
        """Save ``state``. If it has an optimizer, add every worker's residuals and random generators."""
        comm = self._usable_comm()
        save = partial(self._save, path, state, storage_options, filter, comm)
        return save() if comm is None else comm.job.retry_on_reconfigure(save)

    def _save(
        self, path: Any, state: dict[str, Any], storage_options: Any, filter: Any, comm: Communicator | None
    ) -> None:
        engine = self._engine
        if engine is not None and comm is not None:
            engine.observer.pause()
            engine.replica.swap_in_averaged()
            if engine.replica.steps_alone and not self._splits:
                weight_copies.average(comm, weight_copies.find(engine.replica.modules, state))
        checkpoint = self._convert_stateful_objects_in_state(state, filter=filter or {})
        if engine is not None and comm is not None:
            optimizers = {
                key: entry
                for key, entry in state.items()
                if isinstance(entry, Optimizer) and entry in engine.replica.optimizer_steps
            }
            for key, optimizer in optimizers.items():
                checkpoint[key] = engine.states.with_ours(optimizer, checkpoint.get(key, {}), self._on_this_host(path))
            if optimizers:
                checkpoint[KEY] = engine.saved_state.own_entry()
        self._write(checkpoint, path, storage_options, comm)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        entries = state.values() if isinstance(state, Mapping) else [state]
        optimizers = [entry for entry in entries if isinstance(entry, Optimizer)]
        with ExitStack() as undo:
            for optimizer in optimizers:
                if self._engine is None or optimizer not in self._engine.replica.optimizer_steps:
                    undo.callback(replace_method(optimizer, "load_state_dict", partial(self._load_early, optimizer)))
            read = partial(checkpoints.read, path, copy.copy(self.checkpoint_io), weights_only, self._split_keys(state))
            is_resume = bool(optimizers) and isinstance(state, Mapping)
            undo.callback(
                replace_method(
                    self.checkpoint_io, "load_checkpoint", lambda *_, **__: self._read(read, path, is_resume)
                )
            )
            remainder = super().load_checkpoint(path, state, strict, weights_only)
        if self._engine is not None:
            self._engine.states.show_loaded_gradients()
        saved = remainder.pop(KEY, None) if state else None
        if saved is not None and optimizers and self._engine is not None:
            self._engine.saved_state.restore_random(saved)
        return remainder

    def _read(self, read: Callable[[], dict[str, Any]], path: Any, is_resume: bool) -> dict[str, Any]:
        checkpoint = read()
        if is_resume and (comm := self._usable_comm()) is not None:
            schema.check_same_checkpoint(comm, schema.describe_checkpoint(checkpoint))
        if is_resume:
            self._find_worker_files(path, checkpoint.values())
        return checkpoint

    def _split_keys(self, state: Any) -> list[str] | None:
        if self._engine is None or not self._splits:
            return None
        known = [*self._engine.replica.modules, *self._wrappers, *self._engine.replica.optimizer_steps]
        entries = state.items() if isinstance(state, Mapping) else ()
        return [key for key, entry in entries if any(entry is each for each in known)]

    def _load_early(self, optimizer: Optimizer, load: Callable[..., None], saved: dict[str, Any]) -> None:
        """Load an optimizer that has not been set up yet, and keep our part of its state until it is."""
        load(saved)
        if KEY in saved:
            self._loaded_early[optimizer] = saved[KEY]

    def _launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work = partial(function, *args, **kwargs)
        self._loggers = list(getattr(args[0], "loggers", ())) if args else []
        if not self._forks:
            return self._run_here(work)
        if names.launches_nothing(function):
            raise ConfigurationError("In a notebook the workers are forks, and need a function: fabric.launch(train).")

        def work_and_report() -> Any:
            result = work()
            return result if self._reports_to_notebook else None

        return self._run_forked(work_and_report)[0]

    def _may_clip(self, optimizer: Optimizer, clipping: str) -> bool:
        """Return whether to clip now: only an averaged gradient that is about to be applied is clipped."""
        if self.config.max_grad_norm is not None:
            raise ConfigurationError(
                f"Clipping is set twice: max_grad_norm={self.config.max_grad_norm:g} and fabric.clip_gradients(). "
                "Remove one of the two.",
                on_all_workers=True,
            )
        update = self._training_engine().replica.optimizer_steps.get(optimizer)
        if update is not None and update.group.is_due:
            update.clipping = clipping
            update.ensure_averaged()
        return update is None or (update.group.is_due and (self._splits or bool(update.gradients())))

    def _drop_abandoned_modules(self, engine: Engine) -> None:
        """Remove the modules whose wrappers every worker has dropped, so that a loop over models does not keep all."""
        if not engine.replica.modules:
            return
        gc.collect()
        alive = {wrapper.module for wrapper in self._wrappers}
        votes = engine.comm.all_gather_object(
            "the set-up of a module", [module in alive for module in engine.replica.modules]
        )
        for module, *alive_by_rank in zip(engine.replica.modules, *votes, strict=True):
            if not any(alive_by_rank):
                engine.replica.remove_module(module, engine.remove_optimizer)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, ReplicatedModule) else module
