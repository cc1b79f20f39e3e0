"""Keeps the process groups inside a replica across a reconfiguration, which destroys every group that torch knows."""

import ctypes

import torch
import torch.distributed as dist

_TABLES = ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag")


class PersistentGroups:
    """Groups that shards and hooks refer to. They need no repair, as a replica's workers stay or leave together."""

    def __init__(self) -> None:
        self._entries: dict[dist.ProcessGroup, dict[str, object]] = {}
        self._count = 0

    def add(self, group: dist.ProcessGroup) -> None:
        world = dist.distributed_c10d._world
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # Its destructor could wait for a lost worker.
        self._entries[group] = {table: getattr(world, table)[group] for table in _TABLES}
        self._count = world.group_count

    def hide(self) -> None:
        for group in self._entries:
            for table in _TABLES:
                getattr(dist.distributed_c10d._world, table).pop(group, None)

    def restore(self, rank: int) -> None:
        """Register the groups with torch again. Call it just after the new default group has been made."""
        world = dist.distributed_c10d._world
        for group, entries in self._entries.items():
            for table, entry in entries.items():
                getattr(world, table)[group] = entry
            world.pg_group_ranks[group] = {rank - group.rank() + index: index for index in range(group.size())}
            torch._C._distributed_c10d._register_process_group(group.group_name, group)
        world.group_count = max(world.group_count, self._count)  # Groups are named by this count.
