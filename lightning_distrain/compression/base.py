"""The interface of a compressor."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Compressor(ABC):
    """Turns a tensor into a smaller payload and back.

    Error feedback is added around it: whatever ``decode`` does not give back is sent with a later step.
    """

    summable: bool = False
    """True if ``decode`` is linear in a floating-point payload whose length depends only on the shape.

    Such payloads are added up on the way (all-reduce). Others are gathered, and each is decoded by every worker.
    """

    fixed_size: bool = False
    """True if the payload's length depends only on the tensor's shape. It saves a round trip per bucket."""

    min_elements: int = 0
    """Tensors with fewer elements travel uncompressed."""

    @abstractmethod
    def encode(self, tensor: Tensor) -> Tensor:
        """The payload: a new 1-D tensor on the same device, of the same dtype in every call for this input dtype.

        ``tensor`` is contiguous, not empty, float32 or float64, and must not be changed. If it is not finite, any
        payload will do: the step is skipped.
        """

    @abstractmethod
    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        """The tensor that ``payload`` stands for, with the shape, dtype and device of ``like``.

        Every worker must get the same bits from the same payload. The values in ``like`` mean nothing.
        """

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        """``total += alpha * decode(payload)``. Override it where that can be done without a temporary."""
        torch.add(total, self.decode(payload, total), alpha=alpha, out=total)

    def gentler(self) -> "Compressor | None":
        """The stage before this one in a ramp: a compressor that sends more, if there is one."""
        return None

    def __repr__(self) -> str:
        return type(self).__name__
