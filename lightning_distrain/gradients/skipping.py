"""What happens when a step is skipped because its gradient is not finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_distrain import foreach
from lightning_distrain.errors import ReplicaError

MOST_IN_A_ROW = 50
MOST_AT_THE_END = 10


class BufferSnapshot:
    """The buffers as they were before the current step's first forward pass, to be put back if the step is skipped."""

    def __init__(self, buffers: Callable[[], list[Tensor]]) -> None:
        self._buffers = buffers
        self._copies: list[Tensor] = []
        self._is_taken = self._has_gradient = False

    def before_batch(self) -> None:
        """Take the snapshot, unless this batch continues an accumulation window."""
        self._is_taken &= self._has_gradient
        self.before_forward()

    def before_forward(self) -> None:
        """Take the snapshot, unless this step has one already."""
        if self._is_taken:
            return
        self._is_taken, buffers = True, self._buffers()
        if not self._fits(buffers):
            with torch.inference_mode(False):
                self._copies = [torch.empty_like(each) for each in buffers]
        if buffers:
            with torch.no_grad():
                foreach.copy_(self._copies, buffers)

    def note_backward(self) -> None:
        self._has_gradient = True

    def end_step(self) -> None:
        self._is_taken = self._has_gradient = False

    def restore(self, only_if_spoilt: bool) -> None:
        """Put the snapshot back. With ``only_if_spoilt``, do so only if a buffer is no longer finite."""
        if not self._fits(buffers := self._buffers()):
            return
        pairs = list(zip(buffers, self._copies, strict=True))
        if not only_if_spoilt or any((copy.isfinite() & ~buffer.isfinite()).any() for buffer, copy in pairs):
            for buffer, copy in pairs:
                buffer.data.copy_(copy)

    def _fits(self, buffers: list[Tensor]) -> bool:
        return len(buffers) == len(self._copies) and all(
            (buffer.shape, buffer.dtype, buffer.device) == (copy.shape, copy.dtype, copy.device)
            for buffer, copy in zip(buffers, self._copies, strict=True)
        )


class SkipCounter:
    """Counts one optimizer's consecutive skipped steps, and ends a job that no longer trains."""

    def __init__(self, on_all_workers: Callable[[], bool]) -> None:
        self._on_all_workers = on_all_workers
        self.reset()

    def reset(self) -> None:
        self._in_a_row, self._scale, self._cause = 0, math.inf, ""

    def note(self, loss_scale: float, cause: str) -> None:
        """Count a skipped step, unless a ``GradScaler`` is still lowering its scale towards 1."""
        is_finding_scale = 1 < loss_scale < self._scale
        self._scale, self._cause = loss_scale, cause
        self._in_a_row += not is_finding_scale
        self._check(MOST_IN_A_ROW)

    def check_at_end(self, updates: int) -> None:
        """Raise if the run ends after many skipped steps in a row, or after any if ``updates`` is 0."""
        self._check(MOST_AT_THE_END if updates else 1)

    def _check(self, limit: int) -> None:
        if self._in_a_row >= limit:
            raise ReplicaError(
                f"Training has stopped making progress: the last {self._in_a_row} steps were skipped, because "
                f"{self._cause}. Check the data and the learning rate, or find the operation with "
                "torch.autograd.detect_anomaly().",
                on_all_workers=self._on_all_workers(),
            )
