"""The process groups of a job whose membership changes, which are replaced in each generation."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.membership.elastic import process_groups
from lightning_distrain.membership.group_pool import GroupPool, Subgroups

_TABLES = ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag")


class ElasticGroupPool(GroupPool):
    """Only the persistent groups stay, because shards and hooks refer to them. Their workers stay or leave together."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._persistent: dict[dist.ProcessGroup, dict[str, object]] = {}
        self._count = 0

    def persistent(self, backend: str, subgroups: Subgroups, timeout: float) -> dist.ProcessGroup:
        self.open.remove(group := super().persistent(backend, subgroups, timeout))
        world = dist.distributed_c10d._world
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # Its destructor could wait for a lost worker.
        self._persistent[group] = {table: getattr(world, table)[group] for table in _TABLES}
        self._count = world.group_count
        return group

    def interrupter(self) -> Callable[[], None]:
        """Return a function with which any thread can fail the collectives of this generation."""
        return partial(process_groups.cut_off, self.open, self.shared_memories)

    def retire(self) -> None:
        """Give up this generation's groups. torch forgets the persistent ones too, until ``begin_generation``."""
        for group in self._persistent:
            for table in _TABLES:
                getattr(dist.distributed_c10d._world, table).pop(group, None)
        process_groups.retire(self.open)
        self.forget()

    def begin_generation(self) -> None:
        """Take in the default group that has just been made, and register the persistent ones with torch again."""
        assert dist.group.WORLD is not None
        self.open.append(dist.group.WORLD)
        world, rank = dist.distributed_c10d._world, self._rank()
        for group, entries in self._persistent.items():
            for table, entry in entries.items():
                getattr(world, table)[group] = entry
            world.pg_group_ranks[group] = {rank - group.rank() + index: index for index in range(group.size())}
            torch._C._distributed_c10d._register_process_group(group.group_name, group)
        world.group_count = max(world.group_count, self._count)  # Groups are named by this count.
