"""Makes and ends process groups whose members may die at any moment."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")
_NEVER_SENT = 1 << 20
_ERROR_LEVEL = 2


def abandonable(make: Callable[[], Result], seconds: float, is_hopeless: Callable[[], bool]) -> Result:
    """Connecting blocks for as long as a peer is missing. So it runs in a thread, which can be left behind."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            future.set_result(make())
        except Exception as error:
            future.set_exception(error if isinstance(error, RuntimeError) else RuntimeError(error))

    thread = threading.Thread(target=run, name="distrain-connect", daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds
    while not futures.wait([future], 0.01).done:
        if is_hopeless() or time.monotonic() > deadline:
            # Should it ever return to Python, it must not register its group in place of a newer one.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            raise RuntimeError("not all workers came")
    return future.result()


def cut_off(groups: Sequence[dist.ProcessGroup], memories: Mapping[Any, Any]) -> None:
    """Fails whatever waits on these groups, here and on the other workers. From any thread."""
    for memory in list(memories.values()):
        if not isinstance(memory, str):
            memory.hang_up()
    for group in list(groups):
        close_connections(group)


def close_connections(group: dist.ProcessGroup) -> None:
    """gloo has no abort, but it closes a group's connections when a receive times out."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if not isinstance(backend, dist.ProcessGroupGloo):
            backend.abort()
        elif device.type == "cpu":
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def quieten() -> None:
    """torch logs a C++ backtrace for each connection that a dead worker leaves. Its variable is read only at import."""
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with suppress(OSError, ValueError):
            ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level").value = _ERROR_LEVEL


def destroy_all() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # A group that was never finished leaves this raised, and the next one's name would differ between workers.
    dist.distributed_c10d._world.group_count = 0
