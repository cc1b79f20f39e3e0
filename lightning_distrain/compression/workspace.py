"""Temporary memory that is not allocated anew in every step, and blocks that stay in a CPU's cache."""

import threading

import torch
from torch import Tensor

_BLOCK_BYTES = 1 << 20


class _Pool(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}


_pool = _Pool()


def scratch(purpose: str, count: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A vector with arbitrary values, valid until this thread asks for the same ``purpose`` again."""
    dtype = dtype or like.dtype
    if not like.is_cpu:
        return like.new_empty(count, dtype=dtype)  # An accelerator's allocator keeps its blocks, and knows its streams.
    buffer = _pool.buffers.get((purpose, dtype))
    if buffer is None or buffer.numel() < count:
        with torch.inference_mode(False):
            buffer = _pool.buffers[purpose, dtype] = torch.empty(count, dtype=dtype, device="cpu")
    return buffer[:count]


def block_length(tensor: Tensor) -> int:
    """How many rows to work on at a time. On an accelerator, all of them."""
    rows = tensor.shape[0]
    blocks = -(-tensor.nbytes // (_BLOCK_BYTES * torch.get_num_threads())) if tensor.is_cpu else 1
    return -(-rows // max(1, blocks))
