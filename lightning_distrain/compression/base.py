"""The interface of a compressor."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Compressor(ABC):
    """The base class of compressors, which turn a tensor into a smaller payload and back.

    A subclass implements ``encode`` and ``decode``. Error feedback is added for it: whatever ``decode`` does not give
    back is sent with a later step.

    Example:
        >>> class Signs(Compressor):
        ...     fixed_size = True
        ...
        ...     def encode(self, tensor):
        ...         size = tensor.abs().mean().float().view(1)
        ...         return torch.cat([size.view(torch.int8), tensor.sign().flatten().to(torch.int8)])
        ...
        ...     def decode(self, payload, like):
        ...         size = payload[:4].clone().view(torch.float32)
        ...         return (size * payload[4:]).to(like.dtype).view(like.shape)
        >>> strategy = DistrainStrategy(compressor=Signs())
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
        """Return the payload: a new 1-D tensor on the same device, whose dtype depends only on the input's dtype.

        Args:
            tensor: A contiguous float32 or float64 tensor that is not empty. It must not be changed. If it is not
                finite, any payload will do, as the step is skipped.
        """

    @abstractmethod
    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        """Return the tensor that ``payload`` stands for. Every worker must get the same bits from the same payload.

        Args:
            payload: A result of ``encode``, or a weighted sum of such results if ``summable`` is True.
            like: A tensor with the shape, dtype and device that the result must have. Its values mean nothing.
        """

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        """Add ``alpha`` times the decoded payload to ``total``. Override this if it can avoid a temporary."""
        torch.add(total, self.decode(payload, total), alpha=alpha, out=total)

    def gentler(self) -> "Compressor | None":
        """Return a compressor that sends more, for the stage before this one in a ramp, or None if there is none."""
        return None

    def __repr__(self) -> str:
        return type(self).__name__
