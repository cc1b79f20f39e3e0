"""Local steps whose weight changes go to servers, so that no worker waits for another's step."""

from typing import Any

import torch

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.consistency import broadcast_tensors
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.compression import working_dtype
from lightning_distrain.config import DistributedConfig
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.local_sgd.asynchronous.policy import AsyncLocalSGD
from lightning_distrain.local_sgd.asynchronous.servers import Servers
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.local_sgd.local_sgd import LocalSGD
from lightning_distrain.local_sgd.policy import SyncPolicy


class ServedLocalSGD(LocalSGD):
    """Local steps that own the servers, which the ``AsyncLocalSGD`` policies of all optimizers share."""

    is_asynchronous = True

    def __init__(self, config: DistributedConfig, link: Link, *args: Any) -> None:
        super().__init__(config, link, *args)
        self.servers = self._new_servers()

    @property
    def counts_skipped_steps(self) -> bool:
        return False

    @property
    def bytes_sent(self) -> int:
        return self.servers.bytes_sent

    @property
    def staleness(self) -> Staleness:
        return self.servers.staleness

    @property
    def job_step(self) -> float:
        return self.servers.job_step

    def reconnect(self, link: Link, subgroup: Communicator) -> Link:
        gradient_link, servers = super().reconnect(link, subgroup), self._new_servers()
        for policy in self.policies.values():
            # The compressor may come from a checkpoint. No push can arrive before the next collective.
            servers.shard.use(policy.averager.compressor)
        servers.job_step = self._take_freshest_anchors(link.comm, self.servers.job_step)
        self.servers = servers
        for policy in self.policies.values():
            assert isinstance(policy, AsyncLocalSGD)
            policy.change_servers(servers)
        return gradient_link

    def close(self) -> None:
        super().close()
        while self.servers.is_open:
            self.servers.close()

    def _forget(self, names: set[str]) -> bool:
        super()._forget(names)
        return False  # The servers still have pieces under these names.

    def _new_servers(self) -> Servers:
        return Servers(self._job_link.comm, self._config)

    def _new_policy(self, group: GradientGroup, averager: Averager) -> SyncPolicy:
        policy = super()._new_policy(group, averager)
        assert isinstance(policy, AsyncLocalSGD)
        policy.servers, policy.counts_for_job = self.servers, not self.policies
        return policy

    def _is_swapped_in_everywhere(self, exactly: bool) -> bool:
        with self.servers.resting():
            return super()._is_swapped_in_everywhere(exactly)

    def _average_weights(self, exactly: bool) -> None:
        self._pull_all()
        super()._average_weights(exactly)
        self.averaged.own.clear()
        self.anchors.clear()

    def _policy_states(self) -> dict[str, Any]:
        return {"anchors": dict(self.anchors), "job_step": self.servers.job_step}

    def _load_policy_states(self, saved: dict[str, Any]) -> None:
        """Start from the other worker's anchors, because its unpushed changes are its own to push."""
        self.servers.job_step = saved["job_step"]
        for name, parameter in (entry for group in self.policies for entry in group.parameters.items()):
            parameter.copy_(saved["anchors"].get(name, parameter))

    @torch.no_grad()
    def _pull_all(self) -> None:
        """Pull the servers' updates for all trained parameters, including those that only others have stepped."""
        parameters = self._parameters()
        self.anchors.take(parameters)
        for name, step in self.servers.pull(self.anchors).items():
            if name in parameters:
                self.anchors.move(name, parameters[name], step, sent=torch.zeros_like(step))

    @torch.no_grad()
    def _take_freshest_anchors(self, comm: Communicator, job_step: float) -> float:
        """Adopt the newest anchors of any worker, as a shard may be lost. Keep this worker's unpushed changes."""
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
