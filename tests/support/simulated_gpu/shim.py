"""Calls into ``shim.cpp``: the current device, and the memory behind a device's tensors."""

import ctypes

import torch

from simulated_gpu.compiling import build

DEVICES = 8
_library = None


def install():
    global _library
    _library = ctypes.CDLL(str(build()))
    _library.install(DEVICES)


def is_installed():
    """Return whether this process's GPUs are simulated."""
    return _library is not None


def on_host(tensor):
    """Return a CPU tensor on the same bytes. Using it is not counted, and not ordered with any stream."""
    return torch.ops.simulated_gpu.on_host.default(tensor) if tensor.is_cuda else tensor


def current_device():
    return _library.get_device()


def set_device(device):
    _library.set_device(index_of(device))


def index_of(device):
    """Return the index of a device given in any of the ways that ``torch.cuda`` takes."""
    device = torch.device(device) if isinstance(device, str) else device
    index = device.index if isinstance(device, torch.device) else device
    return current_device() if index is None or index < 0 else index


def used_devices():
    """Return the indices of the devices on which this process has ever allocated memory."""
    mask = _library.get_used_devices()
    return [index for index in range(DEVICES) if mask >> index & 1]
