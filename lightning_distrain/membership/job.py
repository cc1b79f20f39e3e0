"""A job with fixed membership: its store, its process groups and its shutdown."""

import ctypes
import os
import socket
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from lightning_distrain.config import Timeouts
from lightning_distrain.errors import CommunicationError, DistrainError
from lightning_distrain.membership import network, process, rendezvous
from lightning_distrain.membership.job_store import JobStore
from lightning_distrain.membership.notes import Notes
from lightning_distrain.membership.placement import Placement

Result = TypeVar("Result")

# Our own time-out can say who was waiting, so it must expire before the backend's.
_BACKEND_SLACK_SECONDS = 10

Subgroups = tuple[tuple[int, ...], ...]
"""A partition of all ranks into subgroups that communicate only among themselves."""


class _Processes(Protocol):
    def kill(self) -> None: ...

    def wait(self) -> str | None: ...


class Job:
    """The workers that train together. ``ElasticJob`` overrides what differs when they can be lost."""

    is_elastic = False

    def __init__(self, placement: Placement) -> None:
        self.placement = self.founding = placement
        """``founding`` is the placement at the start. ``placement`` differs from it only with ``min_workers``."""
        self.placement_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.alarm = threading.Event()
        """Set when the current process groups are given up, as after a loss. Each generation has its own alarm."""
        self.generation_cleanups: list[Callable[[], None]] = []
        """Callbacks that run when the current process groups are given up."""
        self.is_detached = False
        """Whether this worker answers its collectives by itself, as a joiner does until it is admitted."""
        self.worker_id = ""
        """This worker's id in ``members``."""
        self.has_state = True
        """False for a joiner until another worker has sent it the training state."""
        self.store = JobStore(None, placement)
        self.notes = Notes()
        self.failed = False
        """Whether an error has stopped this worker, so that the others cannot finish either."""
        self.failures = 0
        """The number of workers lost so far."""
        self.recovery_seconds = 0.0
        """The total time from the start of each collective that a loss interrupted until there were new groups."""
        self.pid = os.getpid()
        self.connected = False
        self.shared_memories: dict[dist.ProcessGroup, Any] = {}
        """For each group that has asked for shared memory: that memory, or the reason why it has none."""
        self.persistent_memories: dict[dist.ProcessGroup, Any] = {}
        """Like ``shared_memories``, for the groups inside a replica, which outlast a reconfiguration."""
        self.persistent_alarm = threading.Event()
        """The alarm of the groups inside a replica. It is never set."""
        self.meshes: dict[object, Any] = {}
        self.first_rebuilders: list[weakref.WeakMethod[Callable[[], None]]] = []
        """Callbacks that all workers run together after a reconfiguration, before any others."""
        self.patches: dict[object, Callable[[], None]] = {}
        """For each patch of another library, the function that undoes it at the job's end."""
        self.end_callbacks: list[Callable[[], None]] = []
        """Callbacks that run at the job's end, while its groups still exist."""
        self.long_wait_listeners: list[Callable[[bool], None]] = []
        """Callbacks that get True when a control message has waited long for the others, and False afterwards."""
        self.listener: socket.socket | None = None
        self.siblings: _Processes | None = None
        """The other workers of this host, if this process has started them."""
        self._owns_default_group = False
        self._groups: list[dist.ProcessGroup] = []
        self._shared_groups: dict[tuple[str, str, float, Subgroups], dist.ProcessGroup | None] = {}
        self._free_groups: dict[tuple[str, float, Subgroups], list[dist.ProcessGroup | None]] = defaultdict(list)
        self._replaced_variables: dict[str, str | None] = {}

    @property
    def shown(self) -> tuple[int, int]:
        """The rank and the number of workers that the user's script sees."""
        return self.placement.rank, self.placement.world_size

    def showing(self, rank: int, size: int) -> AbstractContextManager[None]:
        """Show the user's code this rank and number of workers inside the block. Only an elastic job does so."""
        return nullcontext()

    @property
    def may_write(self) -> bool:
        return True

    @property
    def is_settled(self) -> bool:
        """Whether all workers are sure to have the groups that this one has."""
        return True

    @property
    def speaks_for_host(self) -> bool:
        return self.placement.local_rank == 0

    @property
    def members(self) -> list[str] | None:
        """The workers' ids by rank, as of the last collective of all workers. None if membership is fixed."""
        return None

    @property
    def slots(self) -> list[int] | None:
        """The rank that each of the ``members`` was started with."""
        return None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Have this worker answer its collectives by itself inside the block. It needs ``min_workers``."""
        earlier, self.is_detached = self.is_detached, True
        try:
            yield
        finally:
            self.is_detached = earlier

    def claim(self, path: object) -> bool:
        """Claim the folder of ``path`` for this half of a divided job, and return whether it may write there."""
        return True

    def concede(self) -> None:
        """End training, because the other half of a divided job has claimed a folder. Every worker must call it."""

    def note_failure(self, error: BaseException) -> None:
        """Record the exception that ends this worker. It may be called more than once with the same one."""

    def retry_on_reconfigure(self, call: Callable[[], Result]) -> Result:
        """Run ``call``, and start it again whenever the job reconfigures during one of its collectives."""
        return call()

    def guard(self, wait: Callable[[], Result]) -> Result:
        """Run a wait for others outside a collective, so that a loss interrupts it. Needs ``retry_on_reconfigure``."""
        return wait()

    def lost(self, message: str, alarm: threading.Event) -> CommunicationError:
        """Handle a failed collective on a group that has this ``alarm``, and return the error to raise."""
        self.failed = True
        return CommunicationError(message)

    def disagree(self, ranks: Sequence[int], message: str) -> None:
        """Handle workers that are in another collective than worker 0. If this returns, the caller ends the job."""

    def listen(self) -> None:
        """Open the port of the job's store, if this worker is the one to serve it."""
        if rendezvous.hosts_store(self.placement):
            self.listener = network.listen(self.placement)
            self.placement = self.founding = replace(self.placement, port=self.listener.getsockname()[1])

    def connect(self, backend: str, device: torch.device, timeouts: Timeouts) -> None:
        """Meet the other workers and make the default group, which torchmetrics and the user's code expect."""
        if self.connected:
            return
        if dist.is_initialized():
            store: dist.Store = dist.PrefixStore("distrain", dist.distributed_c10d._get_default_store())
        else:
            process.share_cores(self.placement.local_size)
            store, interface = rendezvous.meet(self.placement, self.listener, timeouts.startup)
            self._choose_interface(interface)
            self._make_default_group(store, backend, device, timeouts)
        self.store = JobStore(store, self.placement)
        self.connected = True

    def shared_group(
        self, purpose: str, backend: str, timeout: float, subgroups: Subgroups
    ) -> dist.ProcessGroup | None:
        """Return a group that all of this process's executors share, so that a loop over Trainers leaks no sockets."""
        key = (purpose, backend, timeout, subgroups)
        if key not in self._shared_groups:
            self._shared_groups[key] = self.lease_group(backend, timeout, subgroups)
        return self._shared_groups[key]

    def lease_group(self, backend: str, timeout: float, subgroups: Subgroups) -> dist.ProcessGroup | None:
        """Return an unshared process group for this worker's subgroup, or None if the worker is alone in it.

        Every worker of the job must call it at the same point.
        """
        if self.is_detached:
            return None
        if free := self._free_groups[backend, timeout, subgroups]:
            return free.pop()
        return self._own_of_new_groups(backend, timeout, tuple(subgroup for subgroup in subgroups if len(subgroup) > 1))

    def persistent_group(self, backend: str, subgroups: Subgroups, timeout: float) -> dist.ProcessGroup:
        """Make a group for torch's use inside a replica, even of one worker. Every worker must call it together."""
        group = self._own_of_new_groups(backend, timeout, subgroups)
        assert group is not None
        return group

    def release_group(
        self, group: dist.ProcessGroup | None, backend: str, timeout: float, subgroups: Subgroups
    ) -> None:
        self._free_groups[backend, timeout, subgroups].append(group)

    def end(self) -> str | None:
        """Leave the job and wait for the workers that this process started. Return a failure's message, if any."""
        failure = self._run_end_callbacks()
        while self.patches:
            self.patches.popitem()[1]()
        if self.failed and self.siblings:
            self.siblings.kill()
        if self.failed:
            # Destroying a group waits for its unfinished collectives, which now never finish.
            for group in [*self._groups, dist.group.WORLD]:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        if dist.is_initialized():
            for owned in [None] if self._owns_default_group else self._groups:
                if self.failed and dist.get_backend(owned) != "gloo":
                    dist.distributed_c10d._abort_process_group(owned)
                else:
                    dist.destroy_process_group(owned)
        self.connected = False
        self._forget_groups()
        _close(self.persistent_memories)
        self.meshes.clear()
        for name, value in self._replaced_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        lost = self.siblings.wait() if self.siblings and not self.failed else None
        return failure or lost

    def _run_end_callbacks(self) -> str | None:
        failure = None
        while self.end_callbacks:
            try:
                self.end_callbacks.pop()()
            except DistrainError as error:
                failure = str(error)
        return failure

    def _own_of_new_groups(self, backend: str, timeout: float, subgroups: Subgroups) -> dist.ProcessGroup | None:
        own, limit = None, timedelta(seconds=timeout + (_BACKEND_SLACK_SECONDS if backend == "gloo" else 0))
        for ranks in subgroups:
            try:
                group = self._making(partial(_new_group, list(ranks), limit, backend))
            except RuntimeError as error:
                raise self._not_connected(error) from error
            if self.placement.rank in ranks:
                own = group
                self._groups.append(group)
        return own

    def _forget_groups(self) -> None:
        _close(self.shared_memories)
        self._groups, self.shared_memories = [], {}
        self._shared_groups.clear()
        self._free_groups.clear()

    def _choose_interface(self, interface: str | None) -> None:
        if interface is not None:
            names = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if self.placement.num_hosts == 1 else [])]
            self.export({name: interface for name in names if name not in os.environ})

    def _making(self, make: Callable[[], Result]) -> Result:
        return make()

    def _make_default_group(
        self, store: dist.Store, backend: str, device: torch.device, timeouts: Timeouts, place: Placement | None = None
    ) -> None:
        hook, place = sys.excepthook, place or self.placement
        try:
            dist.init_process_group(
                # The MPI backend has no store, which gloo groups need.
                "gloo" if backend == "mpi" else backend,
                store=dist.PrefixStore("default", store),
                rank=place.rank,
                world_size=place.world_size,
                timeout=timedelta(seconds=timeouts.collective),
                device_id=device if "nccl" in backend else None,
            )
        except RuntimeError as error:
            raise self._not_connected(error) from error
        finally:
            sys.excepthook = hook
        self._owns_default_group = True

    def _not_connected(self, error: Exception) -> CommunicationError:
        self.failed = True
        return CommunicationError(
            f"Worker {self.placement.rank} could not connect to the others: {rendezvous.first_line(error)} "
            "Between hosts, every TCP port must be open, and GLOO_SOCKET_IFNAME can choose the interface."
        )

    def export(self, variables: dict[str, str]) -> None:
        for name in variables:
            self._replaced_variables.setdefault(name, os.environ.get(name))
        os.environ.update(variables)


def _close(memories: dict[dist.ProcessGroup, Any]) -> None:
    for memory in memories.values():
        if not isinstance(memory, str):
            memory.close()


def _new_group(ranks: list[int], limit: timedelta, backend: str) -> Any:
    if backend != "gloo":
        return dist.new_group(ranks, limit, backend)
    # If the default group has a device, torch makes non-members split its NCCL communicator, and they hang.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        with network.unhurried_threads():
            return dist.new_group(ranks, limit, backend)
    finally:
        world.bound_device_id = device
