"""Tells whether tensors on a GPU have been written to, without making the host wait for the GPU."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor


def seal(tensor: Tensor) -> None:
    """Mark the tensor's memory as copy-on-write. Nothing shares it, so a write only clears the mark."""
    with suppress(RuntimeError):  # Some allocators' memory cannot be marked.
        torch._lazy_clone(tensor.detach())


def is_sealed(tensor: Tensor) -> bool:
    """Return whether no kernel has asked to write to the tensor since ``seal``, not even through ``.data``.

    Some reads break the seal too. ``_foreach`` kernels and replayed CUDA graphs write without asking.
    """
    return type(tensor) is Tensor and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


class ChangeDetector:
    """Tells when tensors are worth comparing with their copies.

    Nearly every write shows at once, in a seal or a version. For the others, the GPU also compares the values in the
    background, and the next call reads its answer.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._marks = [(tensor.detach(), _version_of(tensor)) for tensor in tensors]
        self._answer: tuple[Tensor, torch.Event] | None = None
        for tensor in tensors:
            if tensor.is_cuda:
                seal(tensor)

    def suspects(self, tensors: list[Tensor], compare: Callable[[], Tensor]) -> bool:
        """Return whether a tensor may have changed. ``compare()`` returns a scalar on the GPU, true if one has."""
        if not all(_is_untouched(tensor, *mark) for tensor, mark in zip(tensors, self._marks, strict=True)):
            return True
        if self._answer is not None and self._answer[1].query():
            (has_changed, _), self._answer = self._answer, None
            if has_changed:
                return True
        if self._answer is None:
            differs = compare()
            copy = differs.to("cpu", non_blocking=True)
            self._answer = copy, torch.accelerator.current_stream(differs.device).record_event()
        return False


def _is_untouched(tensor: Tensor, alias: Tensor, version: int | None) -> bool:
    if tensor.numel() == alias.numel() == 0:
        return True
    is_same = tensor.device == alias.device and tensor.is_set_to(alias)
    return is_same and is_sealed(tensor) and _version_of(tensor) == version


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
