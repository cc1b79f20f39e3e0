"""Temporary memory that is reused from step to step, and block sizes that fit a CPU's cache."""

import threading
from collections import deque

import torch
from torch import Tensor

_BLOCK_BYTES = 1 << 20


class _Pool(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}


_pool = _Pool()


class Recycler:
    """Reuses CPU memory that no tensor refers to any more, as a GPU's allocator does by itself."""

    def __init__(self, most_blocks: int | None = None) -> None:
        self._storages: deque[torch.UntypedStorage] = deque(maxlen=most_blocks)

    def take(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = length * dtype.itemsize
        if device.type != "cpu":
            return torch.empty(length, dtype=dtype, device=device)
        # The C library would return a large block to the system and fault it in again, or fragment its heap.
        fitting = (each for each in self._storages if size <= each.nbytes() < 2 * size)
        storage = next((each for each in fitting if torch._C._storage_Use_Count(each._cdata) == 1), None)
        if storage is None:
            self._storages.append(storage := torch.UntypedStorage(size, device=device))
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (length,), (1,))


def scratch(purpose: str, count: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised vector, which is valid until this thread asks for the same ``purpose`` again."""
    dtype = dtype or like.dtype
    if not like.is_cpu:
        return like.new_empty(count, dtype=dtype)  # An accelerator's allocator keeps its blocks, and knows its streams.
    buffer = _pool.buffers.get((purpose, dtype))
    if buffer is None or buffer.numel() < count:
        with torch.inference_mode(False):
            buffer = _pool.buffers[purpose, dtype] = torch.empty(count, dtype=dtype, device="cpu")
    return buffer[:count]


def block_length(tensor: Tensor) -> int:
    """Return how many rows to process at a time: what fits the cache on a CPU, and all of them on an accelerator."""
    rows = tensor.shape[0]
    blocks = -(-tensor.nbytes // (_BLOCK_BYTES * torch.get_num_threads())) if tensor.is_cpu else 1
    return -(-rows // max(1, blocks))
