"""``Engine``: connects the parts of one worker's training, and calls them in the order of a step.

A step reads from top to bottom: the forward pass, the backward pass with its exchange, and the optimizer's step.
"""

import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_distrain.checkpoint.registry import StateRegistry
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.signals import Signals
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.config import DistributedConfig
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.engine import parameter_watch, settings, status, summary
from lightning_distrain.engine.observer import Observer
from lightning_distrain.engine.ownership import Ownership, allow_steps, taken_over
from lightning_distrain.engine.tuning import Tuning
from lightning_distrain.gradients.group import GradientGroup, Pass
from lightning_distrain.gradients.hooks import BackwardHooks, after_this_backward, inside_backward
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.log import log
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.store_keys import StoreKeys
from lightning_distrain.model_parallel.splitting import pipeline_of
from lightning_distrain.recovery.loop import LoopRecovery
from lightning_distrain.recovery.manager import RecoveryManager
from lightning_distrain.replica import optimizer_methods
from lightning_distrain.replica.optimizer_states import OptimizerStates
from lightning_distrain.replica.replica import Replica
from lightning_distrain.telemetry.meter import Meter

START = "the start of a replica"


class Engine:
    """The owner of a front end's training parts. They never refer to it; each is given the parts that it needs."""

    _replica_class: type[Replica] = Replica
    _observer_class: type[Observer] = Observer
    _states_class: type[OptimizerStates] = OptimizerStates

    def __init__(
        self,
        config: DistributedConfig,
        comm: Communicator,
        micro_batches: int | None = None,
        is_hand_written: bool = True,
    ) -> None:
        """Build the parts. A caller that counts micro-batches itself overrides the config with ``micro_batches``."""
        self.config, self.comm, meter = config, comm, Meter(comm)
        self.settings = settings.shared_settings(config)
        """The settings that must be the same on all workers, joiners included."""
        settings.check_same_settings(comm, self.settings)
        place = comm.job.placement
        own = uuid.uuid4().hex, place.host_id, comm.job.store.round_trip() if place.spans_hosts else 0.0
        (name, first_host, _), *others = comm.all_gather_object(START, own)
        keys, comm.job.status.round_trips = (
            StoreKeys(name),
            {host: trip for _, host, trip in others if host != first_host},
        )
        self.signals = Signals(comm.job, keys.prefix)
        self._beginning = threading.RLock()
        self._hooks = BackwardHooks(self._begin_from_hook, self._take_gradient)
        self.replica = replica = self._replica_class(config, comm, self.signals, self._hooks)
        self.ownership = Ownership(replica, self._hooks, self.remove_optimizer)
        self.data = data = TrainingData(config, comm, replica, keys, self.signals)
        data.saves_window = partial(_saves_window, replica)
        self.states = self._states_class(replica)
        self.states.is_in_pass = lambda: bool(data.epochs)
        self.saved_state = StateRegistry(comm, data.random)
        self.observer = self._observer_class(replica, data, meter)
        self.tuning = Tuning(replica, self.observer, self.signals, self.states) if config.auto_tune else None
        self.recovery: RecoveryManager | None = None
        if isinstance(comm.job, ElasticJob):
            self.recovery = RecoveryManager(comm.job, replica, data, self.saved_state, self.settings)
        self.loop = LoopRecovery(self.recovery, self.states) if self.recovery and is_hand_written else None
        if (loop := self.loop) is not None:
            self.observer.logged = lambda: {} if loop.progress.state is None else loop.progress.state.scalars()
        self.activity = 0
        """A counter that grows with every backward pass and every optimizer step."""
        self.did_update = self.has_started = self._is_stepping = False
        self._micro_batches = micro_batches or data.accumulation
        self._unsynchronised: Counter[nn.Module] = Counter()
        self._patches: dict[Optimizer, ExitStack] = {}

    # Setting up and closing

    def require_same(self, subject: str, lines: list[str]) -> None:
        """Raise unless all workers pass the same ``lines``."""
        settings.check_same_settings(self.comm, lines, f"the comparison of {subject}")
        if not self.has_started and not self.activity:
            self.settings += lines

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Take over the optimizer's ``step``, so that it goes through this engine."""
        optimizer_methods.check_not_taken(optimizer)
        self.require_same("an optimizer's settings", settings.optimizer_settings(optimizer))
        update = self.replica.add_optimizer(optimizer, self._micro_batches, self._average)
        if self.recovery is not None and not self.replica.is_asynchronous:
            update.count_replicas = lambda: self.data.plan.workers  # The global batch stays when workers are lost.
            update.on_update = self.recovery.feeds.note_update
        update.tuned = None if self.tuning is None else self.tuning.choice
        update.check_optimizer()
        allow_steps(optimizer)
        options = summary.options_of_a_step(self.config)
        self._patches[optimizer] = optimizer_methods.take_over(optimizer, update, self.states, self._step, options)
        if self.comm.mesh is None:
            self._patches[optimizer].callback(parameter_watch.watch(optimizer, self._hooks))

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        self.replica.remove_optimizer(optimizer)
        self._patches.pop(optimizer).close()

    def start(self) -> None:
        """Before the first backward pass, check that every option has something to act on, and log what is in force."""
        self.replica.refresh()
        if not self.has_started:
            summary.check_options_apply(self.config, self.replica.groups, self.data.loader_batch_sizes)
            if self.comm.backend == "nccl" and self.comm.world_size > 1:
                summary.check_nccl_carries(self.replica.groups)
            self.has_started = True
            describe = weakref.WeakMethod(self._describe)
            self.comm.job.status.training = lambda: (describe() or dict)()
            if self.comm.rank == 0 and not self.comm.job.is_detached:
                log.info(summary.describe(self.replica, self.data))
            if self.tuning is not None:
                self.tuning.start()

    def close(self) -> None:
        """Give the modules and optimizers their own methods back. The state can still be saved."""
        if not self.replica.is_closed:
            self.replica.is_closed = True
            self.replica.link.abort_if_stranded()
            self.observer.close()
            self._hooks.remove()
            for patches in self._patches.values():
                patches.close()
            self.replica.disconnect()
            if self.recovery is not None:
                self.recovery.close()

    def _describe(self) -> dict[str, Any]:
        return status.describe_training(self.replica, self.observer)

    # The forward pass

    def forward(self, module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``run`` on this worker's random numbers, and watch its output for the start of a backward pass."""
        # A compiled graph's backward is one node, which the parameters' own hooks see.
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        if self.ownership.has_given_up(module):
            # Where the module's own `forward` leads here, the call is also that of its new owner.
            if torch.is_grad_enabled() and run is module:
                raise taken_over()
            return run(*args, **kwargs)
        if is_training := torch.is_grad_enabled():
            self._before_forward((args, kwargs))
        elif module.training:
            self.replica.snapshot.before_forward()
        elif self.replica.trains(module):  # An evaluation, and not the pass of a frozen teacher model.
            self.observer.pause()
        with self.data.random.forward():
            output = run(*args, **kwargs)
        if is_training:
            self._hooks.watch_output(output)
        return output

    def pipeline_loss(self, inputs: Any, targets: Any) -> torch.Tensor:
        parts = pipeline_of(self.replica.modules)
        loss: torch.Tensor = self.forward(parts.module, parts.loss, (inputs, targets), {})
        return loss

    def prepare_for_training(self) -> None:
        """Put the model in the state that a training step starts from, and remember its buffers."""
        self.replica.swap_out_averaged()
        if self.has_started:
            self.replica.refresh()  # A new parameter gets worker 0's values before it is used.
        self.replica.snapshot.before_forward()

    def _before_forward(self, inputs: object) -> None:
        if inside_backward():
            return
        self._abort_unfinished_backward()
        if not self.data.is_evaluating:
            if self.loop is not None:
                self.loop.before_forward()
            self.prepare_for_training()
        self.observer.note_forward()
        self.data.weights.note_input(inputs)
        self.replica.reducer.saw_forward = True

    # The backward pass

    def backward(self, run: Callable[[], None], gain: float = 1.0, has_loss: bool = True) -> bool:
        """Run a backward pass, and return whether it was averaged. ``gain`` undoes a division of the loss."""
        if self.comm.job.is_detached:
            run()
            return False
        self._abort_unfinished_backward()
        self._begin(self.data.weights.current if has_loss else 0.0, gain)
        try:
            run()
        except BaseException:
            self.replica.reducer.abandon()
            raise
        return self._finish()

    @contextmanager
    def no_sync(self, module: nn.Module) -> Iterator[None]:
        """Inside the block, the module's gradients add up on this worker and are not sent."""
        self._unsynchronised[module] += 1
        try:
            yield
        finally:
            self._unsynchronised -= Counter([module])

    def _begin(self, weight: float | None, gain: float = 1.0) -> None:
        """Open an exchange for each group whose step is due. ``weight`` is None on a worker without a pass."""
        replica = self.replica
        self.ownership.settle()
        self.start()
        self.observer.note_work(Phase.BACKWARD)
        self._hooks.run_last()
        if self.recovery is not None:
            self.recovery.before_backward()
        groups = replica.groups
        any_due = any(group.is_due for group in groups if group.optimizer is not None) or not replica.optimizer_steps
        blocked = replica.registry.groups_of(self._unsynchronised) if weight is not None else ()

        def exchanged(group: GradientGroup) -> bool:
            return group not in blocked and (any_due if group.optimizer is None else group.is_due)

        scale = 1.0 if replica.scaler is None else float(replica.scaler.scale(torch.ones((), device=self.comm.device)))
        replica.reducer.begin(Pass(weight, scale, 0.0 if self._is_without_data() else gain), groups, exchanged)

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        """Pass a finished gradient to the reducer, which sends each bucket as soon as it is full."""
        self.replica.reducer.take_gradient(parameter)

    def _finish(self, demanded: Collection[GradientGroup] = ()) -> bool:
        """Wait for the exchange, which leaves the averages in ``.grad``, and return whether there was one."""
        replica = self.replica
        self.activity += 1
        self.data.weights.note_backward()
        replica.snapshot.note_backward()
        with replica.link.stopwatch.timing(Phase.ENCODING):
            self.observer.note_work()
            exchanged = replica.reducer.finish(demanded)
        self.observer.note_exchange()
        if not replica.optimizer_steps:
            self._end_step(replica.groups[-1] if exchanged else None)
        return exchanged

    def _begin_from_hook(self) -> None:
        """Open the exchange for a plain ``loss.backward()``, and have it finished when that pass ends."""
        if self.replica.reducer.is_open:
            return
        with self._beginning:  # Autograd runs the hooks of each device in a thread of its own.
            if self.data.weights.is_in_step and not self.replica.reducer.is_open and not self.comm.job.is_detached:
                self._begin(self.data.weights.current)
                after_this_backward(self._finish_from_hook)

    def _finish_from_hook(self) -> None:
        # torch.autograd.grad, as in a gradient penalty, runs our hooks but accumulates nothing.
        if self.replica.reducer.saw_gradient:
            self._finish()
        else:
            self.replica.reducer.abandon()
            self.observer.note_work()

    def _average(self, group: GradientGroup) -> None:
        """Join the others' exchange from the optimizer's step, because this worker has had no backward pass."""
        if not self.comm.job.is_detached:
            self._begin(weight=None)
            self._finish(demanded=[group])

    def _abort_unfinished_backward(self) -> None:
        """Restore the gradients if the last backward pass raised."""
        if not inside_backward():
            self.replica.reducer.abandon()

    def _is_without_data(self) -> bool:
        return self.data.weights.is_stand_in

    # The optimizer's step

    def hold(self) -> None:
        """End a micro-batch of an accumulation window that the caller counts."""
        for group in self.replica.groups:
            group.hold()
        self.did_update = False

    def scaled_step(self, optimizer: Optimizer, step: Callable[[], Any], closure: Callable[[], Any] | None) -> Any:
        """Run ``step``, which goes through a ``GradScaler`` or a precision plugin, or hold it if it is not due."""
        if optimizer not in self.replica.optimizer_steps:
            raise taken_over()
        update, has_scaler = self.replica.optimizer_steps[optimizer], self.replica.scaler is not None
        return self._step(update, lambda: update.step_through(step, closure, has_scaler))

    def _step(self, update: OptimizerStep, step: Callable[[], Any]) -> Any:
        """Run ``step`` and notify the parts before and after. It is re-entered if a scaler calls the optimizer."""
        is_outermost, self._is_stepping = not self._is_stepping, True
        replica, recovery = self.replica, self.recovery if is_outermost else None
        counted = update.updates + update.skipped
        try:
            self._abort_unfinished_backward()
            if replica.local is not None:
                replica.refresh()
                replica.local.before_step()
            self.observer.note_work()
            if recovery is not None:
                recovery.deferral.before_step(update.group)
            result = step()
            if recovery is not None:
                recovery.after_step(update.group)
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


def _saves_window(replica: Replica) -> bool:
    """Return False if the unexchanged gradients are only in ``.grad``, as after ``no_sync``. A resume redoes them."""
    own = [group.local for group in replica.groups if group.optimizer is not None]
    return replica.steps_alone or any(each.held for each in own) or not any(each.pending for each in own)
