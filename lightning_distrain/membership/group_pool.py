"""Makes, lends and destroys the process groups of a job."""

import ctypes
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.membership import nccl, network
from lightning_distrain.membership.placement import Placement

# Our own time-out can say who was waiting, so it must expire before the backend's.
_BACKEND_SLACK_SECONDS = 10

Subgroups = tuple[tuple[int, ...], ...]
"""A partition of all ranks into subgroups that communicate only among themselves."""


class GroupPool:
    def __init__(
        self, make: Callable[[Callable[[], Any]], Any], rank: Callable[[], int], is_detached: Callable[[], bool]
    ) -> None:
        """``make(function)`` runs a function that connects a group, and raises the job's error if that fails."""
        self._make, self._rank, self._is_detached = make, rank, is_detached
        self.open: list[dist.ProcessGroup] = []
        self.shared_memories: dict[dist.ProcessGroup, Any] = {}
        """For each group that has asked for shared memory: that memory, or the reason why it has none."""
        self.persistent_memories: dict[dist.ProcessGroup, Any] = {}
        """Like ``shared_memories``, for the groups inside a replica, which outlast a reconfiguration."""
        self.persistent_alarm = threading.Event()
        """The alarm of the groups inside a replica. It is never set."""
        self.channels: dict[dist.ProcessGroup, Any] = {}
        """The ``EagerChannel`` of each group that has one."""
        self.meshes: dict[object, Any] = {}
        self._owns_default = False
        self._shared_groups: dict[tuple[str, str, float, Subgroups], dist.ProcessGroup | None] = {}
        self._free_groups: dict[tuple[str, float, Subgroups], list[dist.ProcessGroup | None]] = defaultdict(list)

    def make_default(
        self, store: dist.Store, backend: str, device: torch.device, timeout: float, place: Placement
    ) -> None:
        """Make torch's default group, without the exception hook that torch installs with it."""
        hook = sys.excepthook
        connect = partial(
            dist.init_process_group,
            "gloo" if backend == "mpi" else backend,  # The MPI backend has no store, which gloo groups need.
            store=dist.PrefixStore("default", store),
            rank=place.rank,
            world_size=place.world_size,
            timeout=timedelta(seconds=timeout),
            device_id=device if "nccl" in backend else None,
        )
        try:
            self._make(connect)
        finally:
            sys.excepthook = hook
        self._owns_default = True

    def shared(self, purpose: str, backend: str, timeout: float, subgroups: Subgroups) -> dist.ProcessGroup | None:
        """Return a group that all of this process's executors share, so that a loop over Trainers leaks no sockets."""
        key = (purpose, backend, timeout, subgroups)
        if key not in self._shared_groups:
            self._shared_groups[key] = self.lease(backend, timeout, subgroups)
        return self._shared_groups[key]

    def lease(self, backend: str, timeout: float, subgroups: Subgroups) -> dist.ProcessGroup | None:
        """Return an unshared process group for this worker's subgroup, or None if the worker is alone in it.

        Every worker of the job must call it at the same point.
        """
        if self._is_detached():
            return None
        if free := self._free_groups[backend, timeout, subgroups]:
            return free.pop()
        several = tuple(subgroup for subgroup in subgroups if len(subgroup) > 1)
        return self._own_of_new_groups(backend, timeout, several, is_only_ours=True)

    def persistent(self, backend: str, subgroups: Subgroups, timeout: float) -> dist.ProcessGroup:
        """Make a group for torch's use inside a replica, even of one worker. Every worker must call it together."""
        group = self._own_of_new_groups(backend, timeout, subgroups, is_only_ours=False)
        assert group is not None
        return group

    def release(self, group: dist.ProcessGroup | None, backend: str, timeout: float, subgroups: Subgroups) -> None:
        self._free_groups[backend, timeout, subgroups].append(group)

    def any_on_gloo(self) -> dist.ProcessGroup | None:
        return next((group for group in self.open if dist.get_backend(group) == "gloo"), None)

    def abort_on_gpus(self, *others: dist.ProcessGroup) -> None:
        """Abort the NCCL collectives of all groups that were made here, and of ``others``. Any thread may call it."""
        default = dist.group.WORLD if self._owns_default else None
        nccl.abort([*self.open, *others, *([] if default is None else [default])])

    def forget(self) -> None:
        """Drop the groups that have been destroyed or given up, and close their shared memory."""
        _close(self.shared_memories)
        _close(self.channels)
        self.channels = {}
        self.open, self.shared_memories, self._owns_default = [], {}, False
        self._shared_groups.clear()
        self._free_groups.clear()

    def destroy(self, has_failed: bool) -> None:
        """End all groups, and the default one if it was made here."""
        if has_failed:
            # Destroying a group waits for its unfinished collectives, which now never finish.
            for group in [*self.open, dist.group.WORLD]:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
            self.abort_on_gpus()  # It waits for an abort in another thread, which torch's own must not overlap.
        if dist.is_initialized():
            for owned in [None] if self._owns_default else self.open:
                if has_failed and dist.get_backend(owned) != "gloo":
                    dist.distributed_c10d._abort_process_group(owned)
                else:
                    dist.destroy_process_group(owned)
        self.forget()
        _close(self.persistent_memories)
        self.meshes.clear()

    def _own_of_new_groups(
        self, backend: str, timeout: float, subgroups: Subgroups, is_only_ours: bool
    ) -> dist.ProcessGroup | None:
        own, limit = None, timedelta(seconds=timeout + _BACKEND_SLACK_SECONDS)
        for ranks in subgroups:
            group = self._make(partial(_new_group, list(ranks), limit, backend, is_only_ours))
            if self._rank() in ranks:
                own = group
                self.open.append(group)
        return own


def _close(memories: dict[dist.ProcessGroup, Any]) -> None:
    for memory in memories.values():
        if not isinstance(memory, str):
            memory.close()


def _new_group(ranks: list[int], limit: timedelta, backend: str, is_only_ours: bool) -> Any:
    if "nccl" in backend:
        return nccl.new_group(ranks, limit, backend, has_our_watchdog=is_only_ours)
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
