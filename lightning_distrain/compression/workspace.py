"""Temporary memory that is not allocated anew in every step, and blocks that stay in a CPU's cache."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

_BLOCK_BYTES = 1 << 20
_MOST_PREPARED = 1024

Views = TypeVar("Views")


class _Pool(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self.prepared: dict[Hashable, Any] = {}


_pool = _Pool()


class Recycler:
    """Hands out memory that nothing refers to any more. The C library would give a large block back to the system and
    fault it in again, or let its heap grow between lasting tensors. A GPU's allocator does this itself."""

    def __init__(self, most_blocks: int | None = None) -> None:
        self._storages: deque[torch.UntypedStorage] = deque(maxlen=most_blocks)

    def take(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = length * dtype.itemsize
        if device.type != "cpu":
            return torch.empty(length, dtype=dtype, device=device)
        fitting = (each for each in self._storages if size <= each.nbytes() < 2 * size)
        storage = next((each for each in fitting if torch._C._storage_Use_Count(each._cdata) == 1), None)
        if storage is None:
            self._storages.append(storage := torch.UntypedStorage(size, device=device))
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (length,), (1,))


def scratch(purpose: str, count: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A vector with arbitrary values, valid until this thread asks for the same ``purpose`` again."""
    dtype = dtype or like.dtype
    if not like.is_cpu:
        return like.new_empty(count, dtype=dtype)  # An accelerator's allocator keeps its blocks, and knows its streams.
    buffer = _pool.buffers.get((purpose, dtype))
    if buffer is None or buffer.numel() < count:
        with torch.inference_mode(False):
            buffer = _pool.buffers[purpose, dtype] = torch.empty(count, dtype=dtype, device="cpu")
        _pool.prepared.clear()  # Or its views would keep the old buffer alive.
    return buffer[:count]


def prepared(make: Callable[[Tensor, int], Views], like: Tensor, setting: int) -> Views:
    """``make(like, setting)``, kept for later tensors of this shape: on a CPU, making views adds up."""
    if not like.is_cpu:
        return make(like, setting)
    key = make, setting, like.shape, like.dtype
    if key not in _pool.prepared:
        if len(_pool.prepared) >= _MOST_PREPARED:
            _pool.prepared.clear()
        with torch.inference_mode(False):
            _pool.prepared[key] = make(like, setting)
    views: Views = _pool.prepared[key]
    return views


def block_length(tensor: Tensor) -> int:
    """How many rows to work on at a time. On an accelerator, all of them."""
    rows = tensor.shape[0]
    blocks = -(-tensor.nbytes // (_BLOCK_BYTES * torch.get_num_threads())) if tensor.is_cpu else 1
    return -(-rows // max(1, blocks))
