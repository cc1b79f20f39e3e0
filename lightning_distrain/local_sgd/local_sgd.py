"""Local steps: gradients stay within a worker or a host, and the workers exchange weight changes instead."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.config import DistributedConfig, compressor_for, takes_local_steps
from lightning_distrain.gradients.buffers import Buffers, persistent_buffers
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.local_sgd import switch, weight_copies
from lightning_distrain.local_sgd.anchors import Anchors, watch_loading
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.local_sgd.averaged_weights import AveragedWeights
from lightning_distrain.local_sgd.policy import PolicyContext, SyncPolicy


class LocalSGD:
    """Averages gradients only within this worker's subgroup, which is the worker itself or its host.

    After each step, the optimizer's ``SyncPolicy`` may exchange weight changes with all workers.
    """

    is_asynchronous = False

    def __init__(
        self,
        config: DistributedConfig,
        link: Link,
        subgroup: Communicator,
        reducer: Reducer,
        registry: ParameterRegistry,
        policy: type[SyncPolicy],
    ) -> None:
        self.is_on = False
        self.policies: dict[GradientGroup, SyncPolicy] = {}
        self.anchors = Anchors()
        self.averaged = AveragedWeights(link.comm, self._tensors)
        self.subgroup = subgroup
        self._config, self._reducer, self._registry, self._policy = config, reducer, registry, policy
        self._job_link, self._subgroup_link = link, Link(subgroup, two_rounds=False)
        self._watches: dict[nn.Module, ExitStack] = {}
        self.weight_copies: Callable[[], dict[str, Tensor]] = dict
        """Returns the copies of the weights that are kept outside the model, such as a callback's running average."""
        registry.on_replaced = self._forget

    @property
    def counts_skipped_steps(self) -> bool:
        """Whether a skipped step counts as an update, so that a worker that skips alone does not fall behind."""
        return self.is_on

    @property
    def bytes_sent(self) -> int:
        """The number of bytes that were sent outside the job's link."""
        return 0

    @property
    def staleness(self) -> Staleness | None:
        return None

    @property
    def job_step(self) -> float | None:
        """The job's progress, if that is not this worker's number of updates."""
        return None

    def rate_scale(self, group: GradientGroup) -> float:
        return self.policies[group].rule.inner_lr_scale if self.is_on else 1.0

    def rule_state(self, group: GradientGroup) -> dict[str, Any] | None:
        return self.policies[group].rule.state() if self.is_on and group in self.policies else None

    def reconnect(self, link: Link, subgroup: Communicator) -> Link:
        """Switch to the link and subgroup of a new membership, and return the link for gradients."""
        self.subgroup, self._job_link, self._subgroup_link = subgroup, link, Link(subgroup, two_rounds=False)
        for policy in self.policies.values():
            policy.averager.reconnect(link)
        return self._subgroup_link if self.is_on else link

    def reconfigure(self, config: DistributedConfig, is_loaded: bool) -> None:
        """Apply a new config on every worker between steps. ``is_loaded`` means that a checkpoint is being loaded."""
        earlier, self._config = self._config, config
        if (earlier.sync_frequency or 1, earlier.local_steps) != (config.sync_frequency or 1, config.local_steps):
            self.settle()
            if self.is_on and not is_loaded:
                comm = self._job_link.comm
                switch.make_weights_equal(comm, self.policies.values(), self._tensors())
                for group in self.policies if not takes_local_steps(config) else ():
                    assert group.optimizer is not None
                    switch.make_states_equal(comm, group.optimizer)
            self.anchors.clear()
            for group, policy in self.policies.items():
                self.policies[group] = self._new_policy(group, policy.averager)
                self.policies[group].restore_rule(policy.saved_rule)
        self.follow_counters()

    def add_module(self, module: nn.Module) -> None:
        if module not in self._watches:
            self._watches[module] = watch_loading(module, self._note_loading)

    def remove_module(self, module: nn.Module) -> None:
        self._watches.pop(module).close()

    def add_group(self, group: GradientGroup) -> None:
        config = self._config
        averager = Averager(self._job_link, compressor_for(config), config.compression_schedule)
        self.policies[group] = self._new_policy(group, averager)

    def remove_group(self, group: GradientGroup) -> None:
        """Remove the group, leaving its averaged weights in the model. Every worker must call it."""
        self.swap_in(exactly=True)
        self.averaged.forget(group.parameters)
        self.anchors.drop(group.parameters)
        del self.policies[group]

    def _forget(self, names: set[str]) -> bool:
        """Drop the state of replaced parameters. Return whether their names may be used again."""
        for policy in self.policies.values():
            policy.forget(names)
        self.averaged.forget(names)
        self.anchors.drop(names)
        return True

    def follow_counters(self) -> None:
        """Turn local steps on or off. They begin when an optimizer has applied ``local_steps.start`` updates."""
        groups = self._registry.groups
        is_on = max(group.averager.updates for group in groups) >= self._config.local_steps.start
        is_on &= takes_local_steps(self._config)
        link = self._subgroup_link if is_on else self._job_link
        for group in groups:
            group.averager.relink(link, compresses=not is_on)
        if is_on != self.is_on:
            self.is_on = is_on
            self._reducer.relink(link, Buffers(link.comm), carries_requests=not is_on)
            self._reducer.buffers.watch(self._registry.modules)

    def before_step(self) -> None:
        self.swap_out()
        for group in self.policies if self.is_on else ():
            self.anchors.take(group.parameters)

    def after_step(self, group: GradientGroup, applied: bool) -> None:
        if self.is_on:
            with self._job_link.stopwatch.timing(Phase.ENCODING):
                self.policies[group].after_step(applied)
        else:
            self.follow_counters()

    def swap_in(self, exactly: bool = False) -> None:
        """Put the averaged weights in the model until training continues. Every worker must call it.

        Unless ``exactly`` is set, a job that compresses may round the changes since its last exchange.
        """
        if self.is_on and not self._job_link.comm.job.is_detached:
            self._job_link.comm.job.retry_on_reconfigure(lambda: self._swap_in(exactly))

    def _swap_in(self, exactly: bool) -> None:
        if not self.averaged.is_swapped_in:
            # Push before resting in a collective, so that the last push stays within the staleness limit.
            self.settle()
        if not self._is_swapped_in_everywhere(exactly):
            self.swap_out()
            self.settle()
            self._average_weights(exactly)

    def _is_swapped_in_everywhere(self, exactly: bool) -> bool:
        return self.averaged.is_swapped_in_everywhere(exactly)

    def _average_weights(self, exactly: bool) -> None:
        policies = () if exactly else self.policies.values()
        self.averaged.swap_in({name: mean for each in policies for name, mean in each.mean_weights().items()})
        frozen = {name: each for name, each in self._all_parameters().items() if name not in self.averaged.sums}
        weight_copies.average(self._job_link.comm, frozen | self.weight_copies())

    def swap_out(self) -> None:
        """Restore this worker's own weights after ``swap_in``, keeping those that the user has edited."""
        edited = self.averaged.swap_out()
        for policy in self.policies.values() if edited else ():
            policy.note_edited(edited)

    def close(self) -> None:
        for module in list(self._watches):
            self.remove_module(module)
        self._subgroup_link.close()

    def settle(self) -> None:
        for policy in self.policies.values():
            policy.settle()

    def state_for_joiner(self) -> dict[str, Any]:
        """Return what a joiner needs to continue this worker's period. It needs no other worker."""
        averaged = self.averaged
        return {"averaged": (averaged.own, averaged.sums) if averaged.is_swapped_in else None} | self._policy_states()

    def load_as_joiner(self, saved: dict[str, Any]) -> None:
        self._load_policy_states(saved)
        if saved["averaged"] is not None:
            self.averaged.load(*saved["averaged"])

    def _policy_states(self) -> dict[str, Any]:
        policies = self.policies.values()
        return {
            "policies": [
                (each.outer_state(), each.own_state(), each.averager.feedback.warm_starts) for each in policies
            ]
        }

    def _load_policy_states(self, saved: dict[str, Any]) -> None:
        for policy, (outer, own, warm_starts) in zip(self.policies.values(), saved["policies"], strict=False):
            policy.restore_as_joiner(outer, own)
            placed = {name: start.to(policy.group.parameters[name].device) for name, start in warm_starts.items()}
            policy.averager.feedback.load({}, placed)

    def _new_policy(self, group: GradientGroup, averager: Averager) -> SyncPolicy:
        context = PolicyContext(self._config, self.anchors, self._reducer, self._buffers, self._registry.embeddings)
        return self._policy(group, averager, context)

    def _note_loading(self) -> None:
        """Tell the policies that weights were loaded. While the averages are swapped in, ``swap_out`` checks that."""
        for policy in self.policies.values() if not self.averaged.is_swapped_in else ():
            if policy.parameters:
                policy.note_replaced_weights()

    def _all_parameters(self) -> dict[str, Tensor]:
        return {name: each for group in self._registry.groups for name, each in group.parameters.items()}

    def _parameters(self) -> dict[str, Tensor]:
        named = self._all_parameters().items()
        return {name: parameter for name, parameter in named if parameter.requires_grad or name in self.anchors}

    def _buffers(self) -> dict[str, Tensor]:
        return persistent_buffers(self._registry.modules)

    def _tensors(self) -> dict[str, Tensor]:
        return {**self._parameters(), **self._buffers()}
