"""The one job that this process belongs to: its store, its process groups and its end.

torch's default process group is one per process, so this is too.
"""

import atexit
import ctypes
import os
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.cluster import command, launcher, network, rendezvous
from lightning_distrain.cluster.membership import Placement, Request, check_request, place
from lightning_distrain.cluster.noticeboard import Noticeboard
from lightning_distrain.config import Timeouts
from lightning_distrain.errors import CommunicationError, ConfigurationError, DistrainError

# Our own deadline, which can say who was waiting, must come before the backend's.
_BACKEND_SLACK_SECONDS = 10

Teams = tuple[tuple[int, ...], ...]
"""All ranks, in parts that communicate only among themselves."""


class Job:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.noticeboard = Noticeboard(None, placement)
        self.failed = False
        """An exception has ended this worker's part, so the others cannot finish theirs."""
        self.hydra_job = command.hydra_job()
        self.pid = os.getpid()
        self.connected = False
        self.shared_memories: dict[dist.ProcessGroup, Any] = {}
        """For each group that has asked: its shared memory, which ends with the job, or why it has none."""
        self.farewells: list[Callable[[], None]] = []
        """Run at the job's end, while its groups still exist."""
        self.long_wait_listeners: list[Callable[[bool], None]] = []
        """Told when a control message has begun to wait long for the other workers, and when that is over."""
        self._listener: socket.socket | None = None
        self._siblings: launcher.Siblings | None = None
        self._owns_default_group = False
        self._groups: list[dist.ProcessGroup] = []
        self._shared_groups: dict[tuple[str, str, float, Teams], dist.ProcessGroup | None] = {}
        self._free_groups: dict[tuple[str, float, Teams], list[dist.ProcessGroup | None]] = defaultdict(list)
        self._replaced_variables: dict[str, str | None] = {}

    def start_workers(self) -> None:
        """Opens the store's port and, unless a launcher has done so, starts this host's other workers."""
        placement = self.placement
        if dist.is_initialized():
            return
        if rendezvous.hosts_store(placement):
            self._listener = network.listen(placement)
            self.placement = placement = replace(placement, port=self._listener.getsockname()[1])
        if placement.started_by is None and placement.local_size > 1:
            if command.is_interactive():
                raise ConfigurationError(
                    f"{placement.local_size} workers need a script that can be run again. "
                    "In a notebook, use Trainer or fabric.launch(function)."
                )
            self._siblings = launcher.Siblings(placement)
        if placement.world_size > 1:
            self._export(placement.variables())

    def connect(self, backend: str, device: torch.device, timeouts: Timeouts) -> None:
        """Meets the other workers and makes the default group, which torchmetrics and the user's code expect."""
        if self.connected:
            return
        if dist.is_initialized():
            store: dist.Store = dist.PrefixStore("distrain", dist.distributed_c10d._get_default_store())
        else:
            launcher.share_cores(self.placement.local_size)
            store, interface = rendezvous.meet(self.placement, self._listener, timeouts.startup)
            if interface is not None:
                names = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if self.placement.num_hosts == 1 else [])]
                self._export({name: interface for name in names if name not in os.environ})
            self._make_default_group(store, backend, device, timeouts)
        self.noticeboard = Noticeboard(store, self.placement)
        self.connected = True

    def shared_group(self, purpose: str, backend: str, timeout: float, teams: Teams) -> dist.ProcessGroup | None:
        """A group for all of this process's executors, so that a loop over many Trainers leaks no sockets."""
        key = (purpose, backend, timeout, teams)
        if key not in self._shared_groups:
            self._shared_groups[key] = self.lease_group(backend, timeout, teams)
        return self._shared_groups[key]

    def lease_group(self, backend: str, timeout: float, teams: Teams) -> dist.ProcessGroup | None:
        """A group of this worker's team that nobody else uses; None if it is alone there.

        Every worker of the job must ask at the same point.
        """
        if free := self._free_groups[backend, timeout, teams]:
            return free.pop()
        own, limit = None, timedelta(seconds=timeout + (_BACKEND_SLACK_SECONDS if backend == "gloo" else 0))
        for ranks in (team for team in teams if len(team) > 1):
            try:
                with network.unhurried_threads() if backend == "gloo" else nullcontext():
                    group = dist.new_group(list(ranks), limit, backend)
            except RuntimeError as error:
                raise self._not_connected(error) from error
            if self.placement.rank in ranks:
                own = group
                self._groups.append(group)
        return own

    def release_group(self, group: dist.ProcessGroup | None, backend: str, timeout: float, teams: Teams) -> None:
        self._free_groups[backend, timeout, teams].append(group)

    def end(self) -> str | None:
        """Leaves the job and waits for the workers that this process started. Returns a failure among them."""
        failure = None
        while self.farewells:
            try:
                self.farewells.pop()()
            except CommunicationError as error:
                failure = str(error)
        if self.failed and self._siblings:
            self._siblings.kill()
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
        while self.shared_memories:
            if not isinstance(memory := self.shared_memories.popitem()[1], str):
                memory.close()
        self._groups.clear()
        self._shared_groups.clear()
        self._free_groups.clear()
        for name, value in self._replaced_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        return self._siblings.wait() if self._siblings and not self.failed else failure

    def _make_default_group(self, store: dist.Store, backend: str, device: torch.device, timeouts: Timeouts) -> None:
        hook = sys.excepthook
        try:
            dist.init_process_group(
                # The MPI backend has no store, which gloo groups need.
                "gloo" if backend == "mpi" else backend,
                store=dist.PrefixStore("default", store),
                rank=self.placement.rank,
                world_size=self.placement.world_size,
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

    def _export(self, variables: dict[str, str]) -> None:
        for name in variables:
            self._replaced_variables.setdefault(name, os.environ.get(name))
        os.environ.update(variables)


_current: Job | None = None


def current_job() -> Job | None:
    return _current if _current is not None and _current.pid == os.getpid() else None


def locate(request: Request) -> Placement:
    """This process's place in the running job, or in the one that it would start."""
    job = current_job()
    if job is not None and job.placement.started_by is None:
        if job.hydra_job != command.hydra_job():
            end_job()
        elif job.placement.world_size == 1:
            return place(request)
    if job := current_job():
        placement = job.placement
    elif dist.is_initialized() and "RANK" not in os.environ:
        rank, size = dist.get_rank(), dist.get_world_size()
        placement = Placement(
            rank=rank, world_size=size, local_rank=rank, local_size=size, started_by="init_process_group"
        )
    else:
        return place(request)
    check_request(request, placement)
    return placement


def start_job(placement: Placement) -> Job:
    """The running job, or a new one with its workers started."""
    job = current_job()
    if job is not None and job.placement.world_size == placement.world_size:
        return job
    end_job()
    job = Job(placement)
    job.start_workers()
    _adopt(job)
    return job


def inherit(placement: Placement, listener: socket.socket | None) -> None:
    """Makes a forked process a worker."""
    job = Job(replace(placement, started_by="a notebook"))
    if listener is not None and placement.rank != 0:
        listener.close()
    else:
        job._listener = listener
    _adopt(job)


def end_job() -> None:
    """Ends the running job, if any. Raises if a worker that this process started has failed."""
    global _current
    job, _current = current_job(), None
    if job is not None and (failure := job.end()):
        raise CommunicationError(failure)


def end_job_if_started_here() -> None:
    """A launcher's workers stay together for the next job of a sweep; ours run one job and end."""
    if (job := current_job()) and job.placement.started_by is None:
        end_job()


def report_failure(error: BaseException) -> None:
    """Prints the error that ends this worker, unless another worker's report says it all, and tells the others."""
    job = current_job()
    placement = job.placement if job else Placement()
    if job is not None:
        job.failed = True
        if not isinstance(error, CommunicationError):
            job.noticeboard.post_failure(error)
    on_all_workers = isinstance(error, DistrainError) and error.on_all_workers
    if placement.local_rank and (on_all_workers or isinstance(error, KeyboardInterrupt)):
        return
    lines = "".join(traceback.format_exception(error)).splitlines()
    if isinstance(error, DistrainError) and not os.environ.get("HYDRA_FULL_ERROR"):
        lines = f"{type(error).__name__}: {error}".splitlines()
    prefix = f"[rank{placement.rank}]: " if placement.world_size > 1 else ""
    sys.stderr.write("".join(f"{prefix}{line}\n" for line in lines))
    sys.stderr.flush()


def _adopt(job: Job) -> None:
    global _current
    _current = job
    atexit.unregister(_end_at_exit)
    atexit.register(_end_at_exit)
    if job.placement.world_size > 1 and sys.excepthook is sys.__excepthook__:
        sys.excepthook = _excepthook


def _excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    report_failure(error)


def _end_at_exit() -> None:
    if (job := current_job()) and getattr(sys, "last_value", None) is not None:
        job.failed = True
    try:
        end_job()
    except CommunicationError as failure:
        print(failure, file=sys.stderr)
        launcher.exit_now(1)
