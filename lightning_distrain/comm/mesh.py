"""Communication under model parallelism: inside a replica's group, and among peers that hold the same part."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_distrain.comm import control
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.transport import Transport
from lightning_distrain.errors import ConfigurationError, DistrainError
from lightning_distrain.membership.elastic.process_groups import has_lost_a_connection

DIMENSIONS = {"sharded": "data_parallel", "tensor": "tensor_parallel", "pipeline": "pipeline_parallel"}


@dataclass
class _Shared:
    """The state that a process's meshes of one layout share, because a model can outlive a Trainer."""

    process_group: dist.ProcessGroup
    device_mesh: DeviceMesh
    inner_mesh: DeviceMesh
    services: list["weakref.WeakMethod[Callable[[], None]]"] = field(default_factory=list)


class Mesh:
    """The communicators and the device mesh of a split model. torch's transfers inside a group cannot be checked or
    interrupted, so the group exchanges a labelled message before each series of them and before each job-wide message.
    Workers that disagree then fail at once, and none blocks in a transfer while another is reconfiguring."""

    def __init__(self, comm: Communicator, is_hybrid: bool) -> None:
        self.layout, self._comm, job = comm.layout, comm, comm.job
        size = self.layout.group_size
        places = comm.all_gather_object("the set-up of the mesh", (self.layout.kind, size, job.placement.host_id))
        if len(layouts := {f"{kind} in groups of {size}" for kind, size, _ in places}) > 1:
            raise ConfigurationError(
                f"The workers' layouts differ: {'; '.join(sorted(layouts))}. "
                "For hosts of unequal size, set model_parallel.group_size.",
                on_all_workers=True,
            )
        within_hosts = is_hybrid and all(place == places[rank - rank % size] for rank, place in enumerate(places))
        self.group = comm.split(self.layout.groups, within_hosts)
        self.peers = comm.split(self.layout.peers)
        self.peers.wide = comm
        self.group.is_recorded = self.peers.is_recorded = False
        job.first_rebuilders.append(weakref.WeakMethod(self._reconnect))

        key = self.layout, comm.backend, comm.device
        if key not in job.groups.meshes:
            job.groups.meshes[key] = self._make_shared()
        self._shared: _Shared = job.groups.meshes[key]
        self.process_group = self._shared.process_group
        self.device_mesh, self.inner_mesh = self._shared.device_mesh, self._shared.inner_mesh
        self._transport = self.group.persistent_transport(self.process_group)
        comm.before_post = self._before_job_message

    @property
    def transport(self) -> Transport:
        """The transport for large tensors inside the group. A reconfiguration does not interrupt it."""
        self._transport.ranks = tuple(dist.get_process_group_ranks(self.process_group))
        return self._transport

    @contextmanager
    def explaining_losses(self, label: str) -> Iterator[None]:
        """Turn the bare ``RuntimeError`` that gloo raises for a lost worker into a ``CommunicationError``."""
        try:
            yield
        except RuntimeError as error:
            is_torchs = self._comm.backend == "gloo" and not isinstance(error, DistrainError)
            if is_torchs and "gloo" in str(error) and has_lost_a_connection(self.process_group):
                raise self._transport.lost(label, error) from error
            raise

    def add_service(self, serve: Callable[[], None]) -> int:
        """Register a method for idle workers to run when their group calls ``ask``, and return its number."""
        self._shared.services.append(weakref.WeakMethod(serve))
        return len(self._shared.services) - 1

    def ask(self, label: str, service: int) -> None:
        self.group.post(label, str(service).encode(), idle_allowed=True)

    def _before_job_message(self, label: str) -> None:
        while asked := next(filter(None, self.group.post(label, b"", idle_allowed=True)), None):
            serve = self._shared.services[int(asked)]()
            assert label == control.IDLE
            assert serve is not None
            serve()

    def _reconnect(self) -> None:
        """Reconnect the communicators in a fixed order, as workers may have been interrupted in different ones."""
        for comm in (self.group, self.peers, self._comm):
            comm.commit(lambda: None)

    def _make_shared(self) -> _Shared:
        comm, own = self._comm, DIMENSIONS[self.layout.kind]
        make = partial(comm.job.groups.persistent, timeout=comm.timeout)
        group = comm.run_atomic(lambda: make(self.group.backend, self.group.subgroups))
        alone = comm.run_atomic(lambda: make("gloo", tuple((rank,) for rank in comm.ranks)))
        names = tuple(DIMENSIONS.values())
        shape = [self.layout.group_size if name == own else 1 for name in names]
        mesh = DeviceMesh.from_group(
            [group if name == own else alone for name in names],
            comm.device.type,
            torch.tensor(self.group.ranks).view(shape),
            mesh_dim_names=names,
        )
        return _Shared(group, mesh, mesh[own])


def mesh_of(comm: Communicator) -> Mesh:
    """Return the mesh of a job whose model is split."""
    assert isinstance(comm.mesh, Mesh)
    return comm.mesh
