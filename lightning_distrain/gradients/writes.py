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
    """Return whether nothing has written to the tensor since ``seal``, not even through ``.data``.

    Some reads break the seal too.
    """
    return type(tensor) is Tensor and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


class ChangeDetector:
    """Tells when tensors that every forward pass may read are worth comparing with their copies.

    Most writes show at once, in a version or an address. One through ``.data`` or by a raw kernel does not, so the GPU
    also compares the values, and the next call reads its answer.
    """

    def __init__(self) -> None:
        self._marks: list[object] | None = None
        self._written: set[int] = set()
        self._answer: tuple[Tensor, torch.Event] | None = None

    def suspects(self, tensors: list[Tensor], compare: Callable[[], Tensor]) -> bool:
        """Return whether a tensor may have changed. ``compare()`` returns a scalar on the GPU, true if one has."""
        earlier, self._marks = self._marks, list(map(_mark, tensors))
        if earlier is None:
            return True
        written = {index for index, mark in enumerate(self._marks) if mark != earlier[index]}
        # A tensor that is rewritten with the same values in every step must not cause a wait in every step.
        is_newly_written, self._written = not written <= self._written, written
        if self._answer is not None and self._answer[1].query():
            (has_changed, _), self._answer = self._answer, None
            if has_changed:
                return True
        if self._answer is None and not is_newly_written:
            differs = compare()
            copy = differs.to("cpu", non_blocking=True)
            self._answer = copy, torch.accelerator.current_stream(differs.device).record_event()
        return is_newly_written


def _mark(tensor: Tensor) -> object:
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version
