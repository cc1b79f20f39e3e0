"""Tells whether tensors on a GPU have been written to, without making the host wait for the GPU."""

from contextlib import suppress

import torch
from torch import Tensor


def seal(tensor: Tensor) -> None:
    """Mark the tensor's memory as copy-on-write. Nothing shares it, so a write only clears the mark."""
    with suppress(RuntimeError):  # Some allocators' memory cannot be marked.
        torch._lazy_clone(tensor.detach())


def is_sealed(tensor: Tensor) -> bool:
    """Return whether nothing has written to the tensor since ``seal``, not even through ``.data``.

    Some reads break the seal too.
    """
    return type(tensor) is Tensor and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


class Seals:
    """Seals tensors, and tells later whether they are still the same ones with the same values."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._aliases = [tensor.detach() for tensor in tensors]
        for tensor in tensors:
            if tensor.is_cuda:  # NumPy can write to a CPU's memory without clearing the mark.
                seal(tensor)

    def are_intact(self, tensors: list[Tensor]) -> bool:
        return all(
            (is_sealed(tensor) and tensor.device == alias.device and tensor.is_set_to(alias))
            or tensor.numel() == alias.numel() == 0
            for tensor, alias in zip(tensors, self._aliases, strict=True)
        )
