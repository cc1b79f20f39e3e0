"""One worker's copy of the job: its modules and optimizers, tied to the parts that keep them in step.

``DistributedDataParallel`` and both strategies are thin faces on this.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_distrain.averaging import consistency
from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.topology import connect
from lightning_distrain.checkpoint.registry import StateRegistry
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.config import DistributedConfig, compressor_for
from lightning_distrain.data.plan import Plan
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.weights import BatchWeights
from lightning_distrain.engine import settings, summary
from lightning_distrain.engine.observer import Observer
from lightning_distrain.engine.tuning import Tuning
from lightning_distrain.gradients.buffers import Buffers
from lightning_distrain.gradients.group import GradientGroup, Pass
from lightning_distrain.gradients.hooks import BackwardHooks, after_this_backward, inside_backward
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.gradients.skipping import BufferSnapshot
from lightning_distrain.local_sgd.asynchronous.servers import Servers
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.local_sgd.local_sgd import LocalSGD
from lightning_distrain.log import log
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.recovery.loop import LoopRecovery
from lightning_distrain.recovery.manager import RecoveryManager
from lightning_distrain.replica import optimizer_methods
from lightning_distrain.replica.optimizer_states import OptimizerStates
from lightning_distrain.rng.worker_random import WorkerRandom

if TYPE_CHECKING:
    from lightning_distrain.data.epoch import Epoch

START = "the start of a replica"


class Replica:
    _registry_class: type[ParameterRegistry] = ParameterRegistry
    _observer_class: type[Observer] = Observer
    _states_class: type[OptimizerStates] = OptimizerStates

    def __init__(
        self,
        config: DistributedConfig,
        comm: Communicator,
        micro_batches: int | None = None,
        is_hand_written: bool = True,
    ) -> None:
        """``micro_batches`` replaces ``gradient_accumulation_steps`` where the caller counts the windows itself."""
        self.config, self.comm = config, comm
        self.in_force = config
        """With what ``auto_tune`` has chosen."""
        self.observer = self._observer_class(self)
        self.weights = comm.step_watcher = BatchWeights()
        self.random = WorkerRandom(comm)
        self.readers: WeakValueDictionary[int, Reader] = WeakValueDictionary()
        """The training loaders, by a number that is the same on all workers."""
        self.scaler: torch.amp.GradScaler | None = None
        self.updates: dict[Optimizer, OptimizerStep] = {}
        self.did_update = False
        self.activity = 0
        """Grows with every backward pass and every optimizer step."""
        self.loader_batch_sizes: list[int | None] = []
        self.plan = Plan(comm)
        self.saved_state = StateRegistry(comm, self.random)
        self.accumulation = config.gradient_accumulation_steps or 1
        """For the summary."""
        self._micro_batches = micro_batches or self.accumulation
        self.settings = settings.shared_settings(config)
        """What all workers must have alike. One that joins later is compared with it too."""
        settings.check_same_settings(comm, self.settings)
        self.snapshot = BufferSnapshot(lambda: self.reducer.buffers.tensors())
        self.name: str = comm.all_gather_object(START, uuid.uuid4().hex)[0]
        self.store_key_counts: Counter[str] = Counter()
        self.epochs: list[Epoch] = []
        """Those that are under way."""
        self.raw_bytes = 0
        """What this worker would have sent for its gradients in a plain all-reduce."""
        self._bytes_of_old_links = 0
        comm.run_atomic(self._assemble)
        self.recovery = RecoveryManager(self, comm.job) if isinstance(comm.job, ElasticJob) else None
        self.loop = LoopRecovery(self, self.recovery) if self.recovery is not None and is_hand_written else None
        self.is_evaluating = False
        """A loop over evaluation data is under way, so a forward pass does not mean that training goes on."""
        self._unsynchronised: Counter[nn.Module] = Counter()
        self.states = self._states_class(self)
        self.tuning = Tuning(self) if config.auto_tune else None
        self._patches: dict[Optimizer, ExitStack] = {}
        self._closed = self.has_started = self._is_stepping = False

    @property
    def peers(self) -> Communicator:
        """The workers that hold the same parameters."""
        return self.comm

    @property
    def modules(self) -> list[nn.Module]:
        return self._registry.modules

    @property
    def groups(self) -> list[GradientGroup]:
        return self._registry.groups

    @property
    def sent_bytes(self) -> int:
        return self._bytes_of_old_links + self._link.bytes_sent + (self.servers.bytes_sent if self.servers else 0)

    @property
    def servers(self) -> Servers | None:
        """Only the asynchronous strategy has them."""
        return None if self.local is None else self.local.servers

    @property
    def staleness(self) -> Staleness | None:
        return None if self.servers is None else self.servers.staleness

    @property
    def steps_alone(self) -> bool:
        return self.local is not None and self.local.is_on

    @property
    def job_step(self) -> float:
        if self.servers is not None:
            return self.servers.job_step
        return next((update.updates for update in self.updates.values()), 0)

    def store_key(self, kind: str) -> str:
        """A new key in the job's store, the same on all workers that have asked for this kind as often."""
        self.store_key_counts[kind] += 1
        return f"{self.name}/{kind}/{self.store_key_counts[kind]}"

    def reconnect(self) -> None:
        """Among other workers. Every worker must call it."""
        sent = self.sent_bytes
        self._link, subgroup = connect(self.config, self.peers)
        link = self._link if self.local is None or subgroup is None else self.local.reconnect(self._link, subgroup)
        for group in self.groups:
            group.averager.reconnect(link)
        self.reducer.reconnect(link)
        self._bytes_of_old_links += sent - self.sent_bytes

    def require_same(self, subject: str, lines: list[str]) -> None:
        """Raise unless all workers pass the same ``lines``."""
        settings.check_same_settings(self.comm, lines, f"the comparison of {subject}")
        if not self.has_started and not self.activity:
            self.settings += lines

    def add_module(self, module: nn.Module) -> None:
        consistency.check_sizes(self.config, module)
        self._check_model(module)
        self._make_equal(module)
        self._registry.add_module(module)
        if self.local is not None:
            self.local.add_module(module)
            self.local.follow_counters()
        self.reducer.buffers.watch(self.modules)

    def remove_module(self, module: nn.Module) -> None:
        """The optimizers that only served it go too."""
        for optimizer in self._registry.remove_module(module):
            self.remove_optimizer(optimizer)
        if self.local is not None:
            self.local.remove_module(module)
        self.reducer.buffers.watch(self.modules)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        optimizer_methods.check_not_taken(optimizer)
        self.require_same("an optimizer's settings", settings.optimizer_settings(optimizer))
        averager = Averager(self._link, compressor_for(self.in_force), self.config.compression_schedule)
        update = self._new_update(GradientGroup(averager, optimizer, self._micro_batches))
        self._registry.add_group(update.group)
        if (local := self.local) is not None:
            local.add_group(update.group)
            local.follow_counters()
            update.local = local
        update.plan = None if self.recovery is None or self.servers is not None else self.plan
        update.tuned = None if self.tuning is None else self.tuning.choice
        self.updates[optimizer] = update
        update.check_optimizer()
        options = summary.options_of_a_step(self.config)
        self._patches[optimizer] = optimizer_methods.take_over(optimizer, update, self.states, self._step, options)

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        if self.local is not None:
            self.local.remove_group(self.updates[optimizer].group)
        self._patches.pop(optimizer).close()
        self._registry.remove_group(self.updates.pop(optimizer).group)

    def scaled_step(self, optimizer: Optimizer, step: Callable[[], Any], closure: Callable[[], Any] | None) -> Any:
        """Runs ``step``, which goes through a ``GradScaler`` or a precision plugin, unless the window goes on."""
        update = self.updates[optimizer]

        def step_if_due() -> Any:
            if not update.group.is_due:
                return update.hold(closure)
            if closure is None:
                update.ensure_averaged()
                if not update.group.is_due:
                    return update.hold()
                if self.scaler is not None and not update.gradients():
                    return update.step_through(lambda: None)  # The scaler would raise.
            return update.step_through(step)

        return self._step(update, closure, step_if_due)

    def refresh(self) -> None:
        """Takes note of new optimizers, parameter groups and loaded state."""
        if newcomers := self._registry.refresh():
            consistency.make_equal(self.peers, newcomers, "the broadcast of new parameters")
        self.states.restore_loaded()

    def swap_in_averaged(self) -> None:
        """Under local steps. They stay in the model until training goes on. Every worker must call it."""
        if self.local is not None and not self._closed:
            self.refresh()
            with self.observer.outside_steps():
                self.local.swap_in()

    def swap_out_averaged(self) -> None:
        """Training goes on."""
        if self.local is not None:
            if self.states.are_loaded:
                self.refresh()
            self.local.swap_out()

    def sync_parameters(self) -> None:
        if self.steps_alone:
            self.swap_in_averaged()
            return
        for module in self.modules:
            self._make_equal(module)
        self.reducer.buffers.take_copy()

    @contextmanager
    def no_sync(self, module: nn.Module) -> Iterator[None]:
        self._unsynchronised[module] += 1
        try:
            yield
        finally:
            self._unsynchronised -= Counter([module])

    def hold(self) -> None:
        """Ends a micro-batch of a window that the caller counts."""
        for group in self._registry.groups:
            group.hold()
        self.did_update = False

    def trains(self, module: nn.Module) -> bool:
        return any(group.optimizer for group in self._registry.groups_of([module]))

    def after_forward(self, output: object) -> None:
        self._hooks.watch_output(output)

    def recover(self) -> None:
        """A pass that began in a hook and then raised never finished."""
        if not inside_backward():
            self.reducer.abandon()

    def backward(self, run: Callable[[], None], gain: float = 1.0, has_loss: bool = True) -> bool:
        """Runs a backward pass. Returns whether gradients were exchanged."""
        if self.comm.job.is_detached:
            run()
            return False
        self.recover()
        self._begin(self.weights.current if has_loss else 0.0, gain)
        try:
            run()
        except BaseException:
            self.reducer.abandon()
            raise
        return self._finish()

    def start(self) -> None:
        """Checks that every option has something to act on, and says what is in force."""
        self.refresh()
        if not self.has_started:
            summary.check_options_apply(self.config, self._registry.groups, self.loader_batch_sizes)
            self.has_started = True
            if self.comm.rank == 0 and not self.comm.job.is_detached:
                log.info(summary.describe(self))
            if self.tuning is not None:
                self.tuning.start()

    def check_progress(self) -> None:
        for update in self.updates.values():
            update.skips.check_at_end(update.updates)

    def close(self) -> None:
        """Leaves the modules and optimizers as they were. The state can still be saved."""
        if not self._closed:
            self._closed = True
            self._link.abort_if_stranded()
            self.observer.close()
            self._hooks.remove()
            for patches in self._patches.values():
                patches.close()
            if self.local is not None:
                self.local.close()
            self._link.close()
            if self.recovery is not None:
                self.recovery.close()

    def _assemble(self) -> None:
        self._link, subgroup = connect(self.config, self.peers)
        self._hooks = BackwardHooks(self._begin_from_hook, self._take_gradient)
        self._registry = self._registry_class(GradientGroup(Averager(self._link), None), self._hooks)
        self.reducer = Reducer(self._link, Buffers(self.peers), self._registry, self.config.find_unused_parameters)
        self.local = (
            None if subgroup is None else LocalSGD(self.config, self._link, subgroup, self.reducer, self._registry)
        )

    def _check_model(self, module: nn.Module) -> None:
        consistency.check_same_model(self.comm, module)

    def _make_equal(self, module: nn.Module) -> None:
        consistency.broadcast_module(self.comm, module)

    def _new_update(self, group: GradientGroup) -> OptimizerStep:
        return OptimizerStep(group, self.config, self.comm, self._average, self.snapshot)

    def _is_without_data(self) -> bool:
        return self.weights.is_stand_in

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        self.reducer.take_gradient(parameter)

    def _step(self, update: OptimizerStep, closure: Callable[[], Any] | None, step: Callable[[], Any]) -> Any:
        is_outermost, self._is_stepping = not self._is_stepping, True
        counted = update.updates + update.skipped
        try:
            self.recover()
            if self.local is not None:
                self.refresh()
                self.local.before_step()
            self.observer.note_work()
            if self.recovery is not None and is_outermost:
                self.recovery.deferral.before_step(update.group)
            result = step()
            if self.recovery is not None and is_outermost:
                self.recovery.deferral.after_step(update.group)
            if is_outermost:
                self._end_step(update.group if update.updates + update.skipped != counted else None)
            return result
        finally:
            self.did_update, self._is_stepping = update.did_update, not is_outermost
            self.activity += 1
            if self.loop is not None and is_outermost and not update.group.is_deferred:
                self.loop.note_step()

    def _end_step(self, updated: GradientGroup | None) -> None:
        self.observer.note_step(updated)
        if updated is not None and self.tuning is not None:
            self.tuning.after_step()

    def _begin(self, weight: float | None, gain: float = 1.0) -> None:
        self.start()
        self.observer.note_work(Phase.BACKWARD)
        self._hooks.run_last()
        if self.recovery is not None:
            self.reducer.agree_on_losses()
            self.recovery.deferral.mark_groups()
        groups = self._registry.groups
        any_due = any(group.is_due for group in groups if group.optimizer is not None) or not self.updates
        blocked = self._registry.groups_of(self._unsynchronised) if weight is not None else ()

        def exchanged(group: GradientGroup) -> bool:
            return group not in blocked and (any_due if group.optimizer is None else group.is_due)

        scale = 1.0 if self.scaler is None else float(self.scaler.scale(torch.ones((), device=self.comm.device)))
        self.reducer.begin(Pass(weight, scale, 0.0 if self._is_without_data() else gain), groups, exchanged)

    def _finish(self, demanded: Collection[GradientGroup] = ()) -> bool:
        self.activity += 1
        self.weights.note_backward()
        self.snapshot.note_backward()
        with self._link.stopwatch.timing(Phase.ENCODING):
            self.observer.note_work()
            exchanged = self.reducer.finish(demanded)
        workers = self.peers.world_size
        self.raw_bytes += sum(group.dense_bytes for group in self.groups) * 2 * (workers - 1) // workers
        if not self.updates:
            self._end_step(self.groups[-1] if exchanged else None)
        return exchanged

    def _average(self, group: GradientGroup) -> None:
        if not self.comm.job.is_detached:
            self._begin(weight=None)
            self._finish(demanded=[group])

    def _begin_from_hook(self) -> None:
        if self.weights.is_in_step and not self.reducer.is_open and not self.comm.job.is_detached:
            self._begin(self.weights.current)
            after_this_backward(self._finish_from_hook)

    def _finish_from_hook(self) -> None:
        # torch.autograd.grad, as in a gradient penalty, runs our hooks but accumulates nothing.
        if self.reducer.saw_gradient:
            self._finish()
        else:
            self.reducer.abandon()
            self.observer.note_work()
