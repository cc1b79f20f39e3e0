"""The part of a run in which gradients stay within a worker, or within a host, and weight changes travel instead."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.consistency import broadcast_tensors
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.compression import working_dtype
from lightning_distrain.config import DistributedConfig, compressor_for, takes_local_steps
from lightning_distrain.gradients.buffers import Buffers, persistent_buffers
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.local_sgd import switch, weight_copies
from lightning_distrain.local_sgd.anchors import Anchors, watch_loading
from lightning_distrain.local_sgd.asynchronous.policy import AsyncLocalSGD
from lightning_distrain.local_sgd.asynchronous.servers import Servers
from lightning_distrain.local_sgd.averaged_weights import AveragedWeights
from lightning_distrain.local_sgd.outer import OuterRule
from lightning_distrain.local_sgd.policy import SyncPolicy
from lightning_distrain.local_sgd.streaming_diloco import StreamingDiLoCo


class LocalSGD:
    """In it, the lanes and the reducer work as ever, but among this worker's *team*: itself, or its host."""

    def __init__(
        self,
        config: DistributedConfig,
        link: Link,
        subgroup: Communicator,
        reducer: Reducer,
        registry: ParameterRegistry,
    ) -> None:
        self.is_on = False
        self.policies: dict[GradientGroup, SyncPolicy] = {}
        self.anchors = Anchors()
        self.averaged = AveragedWeights(link.comm, self._tensors)
        self.subgroup = subgroup
        self.servers = _servers_for(config, link.comm)
        self._config, self._reducer, self._registry = config, reducer, registry
        self._job_link, self._subgroup_link = link, Link(subgroup, two_rounds=False)
        self._watches: dict[nn.Module, ExitStack] = {}
        self.weight_copies: Callable[[], dict[str, Tensor]] = dict
        """Returns the copies of the weights that are kept outside the model, such as a callback's running average."""
        registry.on_replaced = self._forget

    @property
    def counts_skipped_steps(self) -> bool:
        """One worker may skip a step alone, and its counters and schedulers must not fall behind the others'."""
        return self.is_on and self.servers is None

    def rate_scale(self, optimizer: Optimizer) -> float:
        return self._config.local_steps.rate_scale(optimizer, len(self.subgroup.subgroups)) if self.is_on else 1.0

    def reconnect(self, link: Link, subgroup: Communicator) -> Link:
        """Among other workers. Returns the link that gradients take."""
        self.subgroup, self._job_link, self._subgroup_link = subgroup, link, Link(subgroup, two_rounds=False)
        earlier, servers = self.servers, _servers_for(self._config, link.comm)
        for policy in self.policies.values():
            policy.averager.reconnect(link)
        if earlier is not None and servers is not None:
            for policy in self.policies.values():
                # It may be a checkpoint's. No push can come before the collective that follows.
                servers.shard.use(policy.averager.compressor)
            servers.job_step = self._take_freshest_anchors(link.comm, earlier.job_step)
            self.servers = servers
            for policy in self.policies.values():
                assert isinstance(policy, AsyncLocalSGD)
                policy.change_servers(servers)
        return self._subgroup_link if self.is_on else link

    def reconfigure(self, config: DistributedConfig, is_loaded: bool) -> None:
        """Between two steps, on every worker. ``is_loaded``: a checkpoint is about to replace the state anyway."""
        earlier, self._config = self._config, config
        if (earlier.sync_frequency or 1, earlier.local_steps) != (config.sync_frequency or 1, config.local_steps):
            self.settle()
            if self.is_on and not is_loaded:
                comm, policies = self._job_link.comm, self.policies.values()
                switch.make_weights_equal(
                    comm, [each for each in policies if isinstance(each, StreamingDiLoCo)], self._tensors()
                )
                for group in self.policies if not takes_local_steps(config) else ():
                    assert group.optimizer is not None
                    switch.make_states_equal(comm, group.optimizer)
            self.anchors.clear()
            for group, policy in self.policies.items():
                self.policies[group] = StreamingDiLoCo(
                    group, policy.averager, self.anchors, config, self._reducer, self._buffers
                )
        self.follow_counters()

    def add_module(self, module: nn.Module) -> None:
        if module not in self._watches:
            self._watches[module] = watch_loading(module, self._note_loading)

    def remove_module(self, module: nn.Module) -> None:
        self._watches.pop(module).close()

    def add_group(self, group: GradientGroup) -> None:
        config = self._config
        averager = Averager(self._job_link, compressor_for(config), config.compression_schedule)
        if self.servers is None:
            self.policies[group] = StreamingDiLoCo(group, averager, self.anchors, config, self._reducer, self._buffers)
        else:
            self.policies[group] = pushes = AsyncLocalSGD(group, averager, self.anchors, config, self.servers)
            pushes.counts_for_job = len(self.policies) == 1

    def remove_group(self, group: GradientGroup) -> None:
        """Every worker must call it. The agreed values of its parameters stay."""
        self.swap_in()
        self.averaged.forget(group.parameters)
        self.anchors.drop(group.parameters)
        del self.policies[group]

    def _forget(self, names: set[str]) -> bool:
        """Drop the state of replaced parameters. Returns False if asynchronous servers still have it."""
        for policy in self.policies.values():
            if isinstance(policy, StreamingDiLoCo):
                policy.forget(names)
        self.averaged.forget(names)
        self.anchors.drop(names)
        return self.servers is None

    def follow_counters(self) -> None:
        """It begins when an optimizer has applied ``local_steps.start`` updates."""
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

    def swap_in(self) -> None:
        """Puts the agreed weights in the model, until training goes on. Every worker must call it."""
        if self.is_on and not self._job_link.comm.job.is_detached:
            self._job_link.comm.job.retry_on_reconfigure(self._swap_in)

    def _swap_in(self) -> None:
        if not self.averaged.is_swapped_in:
            # Before this worker rests in a collective, so that its last push is within the bound on staleness.
            self.settle()
        with nullcontext() if self.servers is None else self.servers.resting():
            is_swapped_in = self.averaged.is_swapped_in_everywhere()
        if is_swapped_in:
            return
        self.swap_out()
        self.settle()
        if self.servers is not None:
            self._pull_all(self.servers)
        self.averaged.swap_in()
        frozen = {name: each for name, each in self._all_parameters().items() if name not in self.averaged.sums}
        weight_copies.average(self._job_link.comm, frozen | self.weight_copies())
        if self.servers is not None:
            self.averaged.own.clear()
            self.anchors.clear()

    def swap_out(self) -> None:
        """Training goes on."""
        edited = self.averaged.swap_out()
        for policy in self.policies.values() if edited else ():
            if not edited.isdisjoint(policy.parameters):
                policy.note_replaced_weights()

    def close(self) -> None:
        for module in list(self._watches):
            self.remove_module(module)
        self._subgroup_link.close()
        while self.servers is not None and self.servers.is_open:
            self.servers.close()

    def settle(self) -> None:
        for policy in self.policies.values():
            policy.settle()

    def _note_loading(self) -> None:
        """While the agreed weights are shown, checksums tell whether the loaded ones are any different."""
        for policy in self.policies.values() if not self.averaged.is_swapped_in else ():
            if policy.parameters:
                policy.note_replaced_weights()

    @torch.no_grad()
    def _pull_all(self, servers: Servers) -> None:
        """Also for parameters that only others have stepped."""
        parameters = self._parameters()
        self.anchors.take(parameters)
        for name, step in servers.pull(self.anchors).items():
            if name in parameters:
                self.anchors.move(name, parameters[name], step, sent=torch.zeros_like(step))

    @torch.no_grad()
    def _take_freshest_anchors(self, comm: Communicator, job_step: float) -> float:
        """A lost server's shard is gone, but the worker that pulled last has it. Each keeps its unpushed changes."""
        label, parameters = "the search for the freshest weights", self._parameters()
        offers = comm.all_gather_object(label, (job_step if comm.job.has_state else -1.0, list(parameters)))
        source = max(range(len(offers)), key=lambda rank: offers[rank][0])
        named = self._all_parameters()
        own = {name: self.anchors.get(name, named[name].data) for name in offers[source][1]}
        fresh = {name: anchor.to(working_dtype(anchor.dtype), copy=True) for name, anchor in own.items()}
        broadcast_tensors(comm, label, list(fresh.values()), source)
        for name, anchor in fresh.items():
            if name in self.anchors:
                step = anchor - self.anchors[name]
                self.anchors.move(name, named[name], step, sent=torch.zeros_like(step))
            else:
                named[name].data.copy_(anchor)
        return float(offers[source][0])

    def _all_parameters(self) -> dict[str, Tensor]:
        return {name: each for group in self._registry.groups for name, each in group.parameters.items()}

    def _parameters(self) -> dict[str, Tensor]:
        named = self._all_parameters().items()
        return {name: parameter for name, parameter in named if parameter.requires_grad or name in self.anchors}

    def _buffers(self) -> dict[str, Tensor]:
        return persistent_buffers(self._registry.modules)

    def _tensors(self) -> dict[str, Tensor]:
        return {**self._parameters(), **self._buffers()}


def _servers_for(config: DistributedConfig, comm: Communicator) -> Servers | None:
    if config.sync_strategy != "asynchronous":
        return None
    return Servers(comm, config, OuterRule(config.local_steps.outer_lr, config.local_steps.outer_momentum))
