"""Makes and ends process groups whose members may die at any moment."""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_distrain.membership import nccl

Result = TypeVar("Result")
_NEVER_SENT = 1 << 20
_ERROR_LEVEL = 2
_MOST_RETIRED = 48
_retired: list[dist.ProcessGroup] = []
_reapers: list[threading.Thread] = []


def abandonable(make: Callable[[], Result], seconds: float, is_hopeless: Callable[[], bool]) -> Result:
    """Run ``make`` in a thread, as it may block for ever. Abandon it and raise on a time-out or ``is_hopeless()``."""
    future: futures.Future[Result] = futures.Future()
    is_abandoned = False

    def end_if_abandoned(*_: object) -> None:
        if is_abandoned:
            raise SystemExit

    def run() -> None:
        # If an abandoned call returns to Python, it must not register its group in place of a newer one.
        sys.setprofile(end_if_abandoned)
        try:
            future.set_result(make())
        except Exception as error:
            future.set_exception(error if isinstance(error, RuntimeError) else RuntimeError(error))

    thread = threading.Thread(target=run, name="distrain-connect", daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds
    while not futures.wait([future], 0.01).done:
        if is_hopeless() or time.monotonic() > deadline:
            is_abandoned = True
            raise RuntimeError("not all workers came")
    return future.result()


def cut_off(groups: Sequence[dist.ProcessGroup], memories: Mapping[Any, Any]) -> None:
    """Fail every operation that waits on these groups, here and on the other workers. Any thread may call it."""
    for memory in list(memories.values()):
        if not isinstance(memory, str):
            memory.hang_up()
    for group in list(groups):
        close_connections(group)
    nccl.abort(list(groups))


def close_connections(group: dist.ProcessGroup) -> None:
    """Close the group's gloo connections. gloo has no abort, but it closes them when a receive times out."""
    for device in group._device_types:
        if device.type == "cpu" and isinstance(group._get_backend(device), dist.ProcessGroupGloo):
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def quieten() -> None:
    """Stop torch from logging a C++ backtrace for each dead connection. It reads its own variable only at import."""
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with suppress(OSError, ValueError):
            ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level").value = _ERROR_LEVEL


def has_lost_a_connection(group: dist.ProcessGroup) -> bool:
    """Return whether a gloo group has a closed connection, on which a harmless trial receive fails at once."""
    try:
        for peer in set(range(group.size())) - {group.rank()}:
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
    except RuntimeError:
        return True
    return False


def retire(groups: Sequence[dist.ProcessGroup]) -> None:
    """Unregister these groups, but keep them until ``drop_unused`` can free them in a thread. A group's destructor
    waits for transfers, and gloo never fails one that was half done when its connection closed."""
    for group in groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # Not even the interpreter's exit may destroy it.
        _retired.append(group)
    if dist.is_initialized():
        dist.destroy_process_group()
    # The entries of a half-made group would clash with the next one.
    world = dist.distributed_c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag):
        table.clear()
    world.tags_to_pg.clear()
    world.group_count = 0
    torch._C._distributed_c10d._unregister_all_process_groups()


def drop_unused() -> None:
    if len(_retired) > _MOST_RETIRED:
        gc.collect()  # Most are held by cycles, and each has open files.
    # The list's reference, the extra one, and the argument's.
    unused = [_retired.pop(index) for index in reversed(range(len(_retired))) if sys.getrefcount(_retired[index]) <= 3]
    for index in range(len(unused)):
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(unused[index]))
    if unused:
        _reapers[:] = filter(threading.Thread.is_alive, _reapers)
        _reapers.append(threading.Thread(target=unused.clear, name="distrain-reaper", daemon=True))
        _reapers[-1].start()


def await_dropping(seconds: float) -> None:
    """Wait for the threads that free groups. One that leaves a destructor while Python exits aborts the process."""
    while _reapers:
        _reapers.pop().join(seconds)
