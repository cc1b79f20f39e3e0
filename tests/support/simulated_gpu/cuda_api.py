"""The parts of ``torch.cuda`` about devices and their memory."""

import os
import time
from collections import Counter

import torch
from torch import UntypedStorage

from simulated_gpu import counts, shim

_CYCLES_PER_SECOND = 4e9
_is_initialized = False


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return shim.DEVICES if visible is None else len([each for each in visible.split(",") if each])


def init():
    global _is_initialized
    _is_initialized = True


def set_device(device):
    if shim.index_of(device) >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    init()
    shim.set_device(device)


def _exchange_device(device):
    previous = shim.current_device()
    shim.set_device(device)
    return previous


_FUNCTIONS = {
    "is_available": lambda: device_count() > 0,
    "device_count": device_count,
    "init": init,
    "_lazy_init": init,
    "is_initialized": lambda: _is_initialized,
    "current_device": shim.current_device,
    "set_device": set_device,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "get_device_name": lambda device=None: "Simulated GPU",
    "get_device_capability": lambda device=None: (7, 0),
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "empty_cache": lambda: None,
    "memory_reserved": lambda device=None: 1 << 20,
    "memory_stats_as_nested_dict": lambda device=None: Counter(),
    "set_sync_debug_mode": counts.set_sync_debug_mode,
    "_sleep": lambda cycles: time.sleep(cycles / _CYCLES_PER_SECOND),
}


def _copy_of(storage, device):
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def _patch_storages():
    """A CPU build refuses to make or resize a storage on a GPU, which loading, copying and sharding need."""
    to, resize = UntypedStorage.to, UntypedStorage.resize_

    def to_any_device(storage, *, device, non_blocking=False):
        is_gpu = torch.device(device).type == "cuda"
        return _copy_of(storage, device) if is_gpu else to(storage, device=device, non_blocking=non_blocking)

    def resize_without_shrinking(storage, size):
        return storage if storage.is_cuda and size <= storage.nbytes() else resize(storage, size)

    UntypedStorage.to, UntypedStorage.resize_ = to_any_device, resize_without_shrinking
    UntypedStorage.clone = lambda storage: _copy_of(storage, storage.device)


def install():
    for name, function in _FUNCTIONS.items():
        setattr(torch.cuda, name, function)
    _patch_storages()
