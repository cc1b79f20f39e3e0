"""A job with fixed membership: its store, its process groups and its shutdown."""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from lightning_distrain.config import Timeouts
from lightning_distrain.errors import CommunicationError, DistrainError
from lightning_distrain.membership import network, process, rendezvous, routes
from lightning_distrain.membership.exports import Exports
from lightning_distrain.membership.group_pool import GroupPool
from lightning_distrain.membership.job_store import JobStore
from lightning_distrain.membership.notes import Notes
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.status import Status, Whereabouts
from lightning_distrain.patching import Patches
from lightning_distrain.tunnel.client import host_name

Result = TypeVar("Result")


class _Launcher(Protocol):
    def kill(self) -> None: ...

    def wait(self) -> str | None: ...


class Job:
    """The workers that train together. ``ElasticJob`` overrides what differs when they can be lost."""

    is_elastic = False
    _pool_class: type[GroupPool] = GroupPool

    def __init__(self, placement: Placement) -> None:
        self.placement = self.founding = placement
        """``founding`` is the placement at the start. ``placement`` differs from it only with ``min_workers``."""
        self.placement_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.alarm = threading.Event()
        """Set when the current process groups are given up, as after a loss. Each generation has its own alarm."""
        self.generation_cleanups: list[Callable[[], None]] = []
        """Callbacks that run when the current process groups are given up."""
        self.is_detached = False
        """Whether this worker answers its collectives by itself, as a joiner does until its first batch."""
        self.worker_id = ""
        """This worker's id in ``members``."""
        self.has_state = True
        """False for a joiner until another worker has sent it the training state."""
        self.store = JobStore(None, placement)
        self.notes = Notes()
        self.failed = False
        """Whether an error has stopped this worker, so that the others cannot finish either."""
        self.is_exiting_with_error = False
        """Whether the script has called ``sys.exit`` with an error. Only an asynchronous job watches for that."""
        self.failures = 0
        """The number of workers lost so far."""
        self.recovery_seconds = 0.0
        """The total time from the start of each collective that a loss interrupted until there were new groups."""
        self.most_workers = 0
        """How many workers the data can be dealt to, if the job can grow."""
        self.status = Status(self._roster)
        self._founders: list[Whereabouts] = []
        self.pid = os.getpid()
        self.connected = False
        self.groups = self._pool_class(self._make_group, lambda: self.placement.rank, lambda: self.is_detached)
        self.first_rebuilders: list[weakref.WeakMethod[Callable[[], None]]] = []
        """Callbacks that all workers run together after a reconfiguration, before any others."""
        self.patches, self.exports = Patches(), Exports()
        self.end_callbacks: list[Callable[[], object]] = []
        """Callbacks that run at the job's end, while its groups still exist."""
        self.long_wait_listeners: list[Callable[[bool], None]] = []
        """Callbacks that get True when a control message has waited long for the others, and False afterwards."""
        self.listener: socket.socket | None = None
        self.launcher: _Launcher | None = None
        """The launcher of this host's other workers, if this process has started them."""
        self._cause_of_abort: str | None = None
        self._has_raised_abort = False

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

    def all_come(self, store_key: str, seconds: float) -> bool:
        """Return whether every worker calls this within ``seconds``. It is no collective, so some may never call it."""
        return self.retry_on_reconfigure(lambda: self.store.all_come(store_key, seconds))

    def guard(self, wait: Callable[[], Result]) -> Result:
        """Run a wait for others outside a collective, so that a loss interrupts it. Needs ``retry_on_reconfigure``."""
        return wait()

    def lost(self, message: str, alarm: threading.Event) -> CommunicationError:
        """Handle a failed collective on a group that has this ``alarm``, and return the error to raise."""
        self.failed = True
        return CommunicationError(message)

    def abort_on_gpus(self, cause: str, *others: dist.ProcessGroup) -> None:
        """Fail the job from any thread, and abort its NCCL collectives so that they no longer block the GPU."""
        self.failed, self._cause_of_abort = True, self._cause_of_abort or cause
        self.groups.abort_on_gpus(*others)

    def raise_if_aborted(self) -> None:
        if self._cause_of_abort is not None:
            self._has_raised_abort = True
            raise CommunicationError(self._cause_of_abort)

    def disagree(self, ranks: Sequence[int], message: str) -> None:
        """Handle workers that are in another collective than worker 0. If this returns, the caller ends the job."""

    def listen(self) -> None:
        """Open the port of the job's store, if this worker is the one to serve it."""
        if rendezvous.hosts_store(self.placement):
            self.listener = routes.current().listen(self.placement)
            port = routes.current().job_port(self.placement, self.listener)
            self.placement = self.founding = replace(self.placement, port=port)

    def connect(self, backend: str, device: torch.device, timeouts: Timeouts) -> None:
        """Meet the other workers and make the default group, which torchmetrics and the user's code expect."""
        if self.connected:
            return
        if dist.is_initialized():
            store: dist.Store = dist.PrefixStore("distrain", dist.distributed_c10d._get_default_store())
        else:
            process.share_cores(self.placement.local_size)
            store, interface, self._founders = rendezvous.meet(self.placement, device, self.listener, timeouts.startup)
            if self.placement.rank == 0 and not self.placement.is_alone:
                self.status.serve(store)
            self._choose_interface(interface)
            self.groups.make_default(
                routes.current().for_groups(store), backend, device, timeouts.collective, self.placement
            )
        self.store = JobStore(store, self.placement)
        self.connected = True

    def end(self) -> str | None:
        """Leave the job and wait for the workers that this process started. Return a failure's message, if any."""
        failure = self._run_end_callbacks()
        self.status.close()
        self.patches.undo()
        if self.failed and self.launcher:
            self.launcher.kill()
        self.groups.destroy(self.failed)
        self.connected = False
        self.exports.undo()
        lost = self.launcher.wait() if self.launcher and not self.failed else None
        routes.close()
        return failure or lost or (None if self._has_raised_abort else self._cause_of_abort)

    def _roster(self) -> list[Whereabouts]:
        return self._founders

    def _run_end_callbacks(self) -> str | None:
        failure = None
        while self.end_callbacks:
            try:
                self.end_callbacks.pop()()
            except DistrainError as error:
                failure = str(error)
        return failure

    def _choose_interface(self, interface: str | None) -> None:
        if routes.current().is_encrypted:  # The user's own choice would lead traffic past the gateway.
            self.exports.add(dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], network.loopback_interface()))
            self.exports.add({"NCCL_NET": "Socket"})
        elif interface is not None:
            names = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if self.placement.num_hosts == 1 else [])]
            self.exports.add({name: interface for name in names if name not in os.environ})

    def _make_group(self, make: Callable[[], Result]) -> Result:
        try:
            return make()
        except RuntimeError as error:
            raise self._not_connected(error) from error

    def _not_connected(self, error: Exception) -> CommunicationError:
        self.failed = True
        hint = " Between hosts, every TCP port must be open, and GLOO_SOCKET_IFNAME can choose the interface."
        return CommunicationError(
            f"Worker {self.placement.rank} on {host_name()} could not connect to the others: "
            + rendezvous.first_line(error)
            + hint * (not routes.current().is_encrypted)
        )
