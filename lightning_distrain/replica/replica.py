"""One worker's modules and optimizers, with the parts that keep them equal to the other workers'."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_distrain.averaging import consistency
from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.topology import connect
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.signals import Signals
from lightning_distrain.config import DistributedConfig, compressor_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients import stock_wrappers
from lightning_distrain.gradients.buffers import Buffers
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.hooks import BackwardHooks
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.gradients.skipping import BufferSnapshot
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.local_sgd.registry import local_sgd_for
from lightning_distrain.model_parallel.splitting import parts_of


class Replica:
    """Holds the modules and optimizers. The engine calls its methods; it knows nothing of data, metrics or recovery."""

    _registry_class: type[ParameterRegistry] = ParameterRegistry

    def __init__(self, config: DistributedConfig, comm: Communicator, signals: Signals, hooks: BackwardHooks) -> None:
        """Connect to the other workers. Every worker must make one at the same point."""
        self.config, self.comm = config, comm
        self.in_force = config
        """The config with what ``auto_tune`` has chosen."""
        self.scaler: torch.amp.GradScaler | None = None
        self.optimizer_steps: dict[Optimizer, OptimizerStep] = {}
        self.pending_loads: dict[OptimizerStep, Callable[[], None]] = {}
        """Loads of optimizer state that wait for ``refresh``, which gives the parameters their names."""
        self.snapshot = BufferSnapshot(lambda: self.reducer.buffers.tensors())
        self.is_closed = False
        self._bytes_of_old_links = 0

        def assemble() -> None:
            self.link, subgroup = connect(config, self.peers)
            self.registry = self._registry_class(GradientGroup(Averager(self.link), None), hooks)
            self.reducer = Reducer(
                self.link, Buffers(self.peers), self.registry, signals, config.find_unused_parameters
            )
            self.local = (
                None if subgroup is None else local_sgd_for(config, self.link, subgroup, self.reducer, self.registry)
            )

        comm.run_atomic(assemble)

    @property
    def peers(self) -> Communicator:
        """The workers that hold the same parameters."""
        return self.comm

    @property
    def modules(self) -> list[nn.Module]:
        return self.registry.modules

    @property
    def groups(self) -> list[GradientGroup]:
        return self.registry.groups

    @property
    def sent_bytes(self) -> int:
        return self._bytes_of_old_links + self.link.bytes_sent + (self.local.bytes_sent if self.local else 0)

    @property
    def steps_alone(self) -> bool:
        """Whether local steps are under way, so that the weights differ between workers."""
        return self.local is not None and self.local.is_on

    @property
    def is_asynchronous(self) -> bool:
        """Whether the workers have no steps in common."""
        return self.local is not None and self.local.is_asynchronous

    @property
    def staleness(self) -> Staleness | None:
        return None if self.local is None else self.local.staleness

    @property
    def job_step(self) -> float:
        if self.local is not None and self.local.job_step is not None:
            return self.local.job_step
        return next(iter(self.update_counts()), 0)

    def update_counts(self) -> list[int]:
        """Return the number of updates that each optimizer has applied."""
        return [update.updates for update in self.optimizer_steps.values()]

    def common_updates(self) -> list[int]:
        """Return the last optimizer's number of updates in a list, which is empty in an asynchronous job."""
        return [] if self.is_asynchronous else self.update_counts()[-1:]

    def trains(self, module: nn.Module) -> bool:
        return any(group.optimizer for group in self.registry.groups_of([module]))

    def add_module(self, module: nn.Module) -> None:
        """Check that all workers have the same module, and give it the weights of worker 0."""
        stock_wrappers.check_holds_none(module, may_be_sharded=parts_of(module) is not None)
        _check_holds_no_wrapper(module, self)
        consistency.check_sizes(self.config, module)
        self._check_model(module)
        self._make_equal(module)
        self.registry.add_module(module)
        if self.local is not None:
            self.local.add_module(module)
            self.local.follow_counters()
        self._watch_modules()

    def remove_module(self, module: nn.Module, remove_optimizer: Callable[[Optimizer], None]) -> None:
        """Remove the module, and call ``remove_optimizer`` for each optimizer that trained no other module."""
        for optimizer in self.registry.remove_module(module):
            remove_optimizer(optimizer)
        if self.local is not None:
            self.local.remove_module(module)
        self._watch_modules()

    def add_optimizer(
        self, optimizer: Optimizer, micro_batches: int, average: Callable[[GradientGroup], None]
    ) -> OptimizerStep:
        """Give the optimizer a gradient group. Its step calls ``average`` if no backward pass has averaged that."""
        averager = Averager(self.link, compressor_for(self.in_force), self.config.compression_schedule)
        update = self._new_step(GradientGroup(averager, optimizer, micro_batches), average)
        self.registry.add_group(update.group)
        if self.local is not None:
            self.local.add_group(update.group)
            self.local.follow_counters()
            update.local = self.local
        self.optimizer_steps[optimizer] = update
        return update

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        group = self.optimizer_steps[optimizer].group
        if self.local is not None:
            self.local.remove_group(group)
        del self.optimizer_steps[optimizer]
        self.registry.remove_group(group)

    def refresh(self) -> None:
        """Register new optimizers and parameters, and finish the pending loads of optimizer state."""
        if newcomers := self.registry.refresh():
            consistency.make_equal(self.peers, newcomers, "the broadcast of new parameters")
        while self.pending_loads:
            self.pending_loads.popitem()[1]()

    def before_batch(self) -> None:
        self.snapshot.before_batch()

    def resume_window(self, is_owed: bool) -> None:
        """Put a checkpoint's unapplied gradients back in ``.grad``, or drop them if their batches will come again."""
        for group in self.groups:
            if is_owed:
                group.local.drop_loaded()
            group.local.show_loaded(group.parameters)

    def swap_in_averaged(self, exactly: bool = False) -> None:
        """Under local steps, put the workers' mean weights in the model. Every worker must call it."""
        if self.local is not None and not self.is_closed:
            self.refresh()
            with self.comm.instruments.stopwatch.aside():
                self.local.swap_in(exactly)

    def swap_out_averaged(self) -> None:
        """Restore this worker's own weights after ``swap_in_averaged``."""
        if self.local is not None:
            if self.pending_loads:
                self.refresh()
            self.local.swap_out()

    def sync_parameters(self) -> None:
        """Give every worker the weights of worker 0, or under local steps the mean weights."""
        if self.steps_alone:
            self.swap_in_averaged(exactly=True)
            return
        for module in self.modules:
            self._make_equal(module)
        self.reducer.buffers.take_copy()

    def check_progress(self) -> None:
        """Raise if training has ended while its steps were being skipped."""
        for update in self.optimizer_steps.values():
            update.skips.check_at_end(update.updates)

    def reconnect(self) -> None:
        """Make new links after the membership has changed. Every worker must call it."""
        sent = self.sent_bytes
        self.link, subgroup = connect(self.config, self.peers)
        link = self.link if self.local is None or subgroup is None else self.local.reconnect(self.link, subgroup)
        for group in self.groups:
            group.averager.reconnect(link)
        self.reducer.reconnect(link)
        self._bytes_of_old_links += sent - self.sent_bytes

    def disconnect(self) -> None:
        if self.local is not None:
            self.local.close()
        self.link.close()

    def _check_model(self, module: nn.Module) -> None:
        consistency.check_same_model(self.comm, module)

    def _make_equal(self, module: nn.Module) -> None:
        consistency.broadcast_module(self.comm, module)

    def _watch_modules(self) -> None:
        layers = (layer for module in self.modules for layer in module.modules())
        self.reducer.has_own_collectives = any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        self.reducer.buffers.watch(self.modules)

    def _new_step(self, group: GradientGroup, average: Callable[[GradientGroup], None]) -> OptimizerStep:
        return OptimizerStep(group, self.config, self.comm, average, self.snapshot)


def _check_holds_no_wrapper(module: nn.Module, replica: Replica) -> None:
    """Raise if the module is, or contains, the wrapper of another replica's trainable module."""
    for each in module.modules():
        other = getattr(vars(each).get("_engine"), "replica", None)
        if isinstance(other, Replica) and other is not replica and any(p.requires_grad for p in each.parameters()):
            raise ConfigurationError(
                "This module is or contains a wrapper of lightning_distrain, which would exchange each gradient twice. "
                "Pass the module without it: that is the wrapper's `module`.",
                on_all_workers=True,
            )
