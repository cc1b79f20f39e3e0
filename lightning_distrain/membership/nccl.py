"""Makes and aborts NCCL groups, for torch's first NCCL backend and for the one that has replaced it."""

import os
import threading
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.membership.exports import Exports

_ABORT_SECONDS = 10
_aborts: "weakref.WeakKeyDictionary[dist.ProcessGroup, threading.Thread]" = weakref.WeakKeyDictionary()
_aborts_lock = threading.Lock()


def new_group(ranks: list[int], timeout: timedelta, backend: str, has_our_watchdog: bool) -> Any:
    """Make a group on the current GPU. With ``has_our_watchdog``, torch's own does not end the process."""
    # A blocking wait would stop transfers from overlapping, and could not be interrupted.
    variables = {"TORCH_NCCL_BLOCKING_WAIT": "0"} | (tame_watchdog() if has_our_watchdog else {})
    # Without a device, the newer backend takes the GPU whose index is LOCAL_RANK.
    world: Any = dist.group.WORLD
    device = world.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    exports = Exports()
    exports.add(variables)  # A group reads its settings when it is made.
    try:
        return dist.new_group(ranks, timeout, backend, device_id=device)
    finally:
        exports.undo()


def tame_watchdog() -> dict[str, str]:
    """Return the variables that keep torch's watchdog from ending the process or blocking it for a minute."""
    handling = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    users = os.environ.keys() - ({handling} if dist.is_torchelastic_launched() else set())  # torchrun sets it itself.
    names = (handling, "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC")
    return {name: "0" for name in names if name not in users}


def abort(groups: Iterable[dist.ProcessGroup]) -> None:
    """End the groups' collectives on the GPU, which leaves garbage in their outputs. Any thread may call it.

    Each group is aborted once, as the newer backend would free its communicator twice if two threads did so.
    """
    with _aborts_lock:
        on_gpus = [group for group in groups if _gpu_backends(group)]
        # One abort may wait for a kernel that only another one ends, so they run side by side.
        for group in on_gpus:
            if group not in _aborts:
                _aborts[group] = threading.Thread(target=_abort, args=(group,), daemon=True)
                _aborts[group].start()
    deadline = time.monotonic() + _ABORT_SECONDS
    for group in on_gpus:
        _aborts[group].join(max(0, deadline - time.monotonic()))


def _abort(group: dist.ProcessGroup) -> None:
    for backend in _gpu_backends(group):
        backend.abort()


def _gpu_backends(group: dist.ProcessGroup) -> list[Any]:
    backends = (group._get_backend(device) for device in group._device_types if device.type != "cpu")
    return [backend for backend in backends if not isinstance(backend, dist.ProcessGroupGloo)]
