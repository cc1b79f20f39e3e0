"""The interface for encoding many tensors into one message, and decoding them, in a single call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sources = Mapping[str, tuple[Tensor, float]]
"""Tensors by name, each with a factor to multiply it by."""


class Segment(NamedTuple):
    """Consecutive entries of a tensor that are encoded together."""

    name: str
    start: int
    """The position of the first entry in the flattened tensor."""
    shape: torch.Size
    offset: int
    """The position of the payload in the message, in bytes. It is a multiple of 8."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)[self.start : self.start + self.shape.numel()].view(self.shape)


class Batch(ABC):
    """Encodes and decodes fixed segments of named tensors.

    All tensors must be contiguous, on ``device`` and of ``dtype``. A name that a mapping of inputs lacks counts as
    zero, and one that a mapping of outputs lacks is not written. An output may be the source of the same name.
    """

    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device) -> None:
        self.segments, self.dtype, self.device = list(segments), dtype, device

    @abstractmethod
    def encode(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], residuals: Mapping[str, Tensor]
    ) -> None:
        """Encode each source plus the codec's share of its ``earlier`` residual, and write what is left of both."""

    @abstractmethod
    def combine(self, messages: Tensor, shares: Tensor, sources: Sources, totals: Mapping[str, Tensor]) -> None:
        """Write the sum of the decoded rows of ``messages`` and of the sources. ``shares`` has a factor for each row,
        and then one for the sources."""

    def decode(self, messages: Tensor, alphas: Sequence[float], totals: Mapping[str, Tensor]) -> None:
        """Write the sum of the decoded rows of ``messages``, each times its alpha, rounded as by ``Packed.unpack``."""
        self.combine(messages, to_device([*alphas, 0.0], self.dtype, self.device), {}, totals)


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the numbers as a tensor on ``device``, without waiting for that device."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
