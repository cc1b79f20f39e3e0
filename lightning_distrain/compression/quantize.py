"""Low-bit quantisation with a scale for each row and each column."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Self

import torch
from torch import Tensor

from lightning_distrain.compression.batch import Batch, Segment, to_device
from lightning_distrain.compression.built_in import MIN_ELEMENTS, Packed
from lightning_distrain.compression.kernels.choice import kernels_for
from lightning_distrain.compression.kernels.format import FEEDBACK_SHARE, STEPS, matrix_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count

FINE_ELEMENTS = 16384


class QuantizeCompressor(Packed):
    """Rounds each entry of a matrix to one of ``2 ** bits`` evenly spaced levels around zero.

    The spacing at (i, j) is ``row[i] * column[j]``, fitted to the mean magnitudes. Adam divides each entry by its
    own typical size, so an error that is small beside the whole tensor can still ruin a quiet row or column.

    Tensors under ``fine_elements`` get four times the bits, up to 8. They cost few bytes, and under SGD it is their
    errors that do the harm.
    """

    name = "quantize"
    feedback_share = FEEDBACK_SHARE

    def __init__(self, bits: int = 2, min_elements: int = MIN_ELEMENTS, fine_elements: int = FINE_ELEMENTS) -> None:
        super().__init__(min_elements)
        self.fine_elements = parse_count("compressor.fine_elements", fine_elements, minimum=0)
        self.bits = parse_count("compressor.bits", bits)
        if self.bits not in STEPS:
            raise ConfigurationError(f"compressor.bits must be one of {list(STEPS)}, got {bits!r}.")

    def gentler(self) -> "QuantizeCompressor | None":
        return self.but(bits=2 * self.bits) if self.bits < 8 else None

    def for_tensor(self, like: Tensor) -> Self:
        return self.finer if like.numel() < self.fine_elements else self

    def payload_bytes(self, shape: torch.Size) -> int:
        return matrix_for(shape, self.bits).payload_bytes

    def batch(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device) -> Batch:
        return kernels_for(dtype, device, self.bits)(segments, dtype, device, self.bits)

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        batch = _batch_for(tensor, self.bits)
        batch.encode(payload, {"": (tensor, 1.0)}, {}, {"": tensor} if subtract else {})

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        batch = _batch_for(total, self.bits)
        shares = to_device([alpha, 1.0], total.dtype, total.device)
        batch.combine(payload[None], shares, {"": (total, 1.0)} if add else {}, {"": total})

    @cached_property
    def finer(self) -> Self:
        """The compressor for tensors under ``fine_elements``."""
        return self.but(bits=min(8, 4 * self.bits))


def _batch_for(tensor: Tensor, bits: int) -> Batch:
    # A batch's tables reach the GPU in the order of the stream that made it, so no other stream may use it.
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
    return _batch_of_one(tensor.shape, tensor.dtype, tensor.device, bits, stream)


@lru_cache(maxsize=1024)
def _batch_of_one(shape: torch.Size, dtype: torch.dtype, device: torch.device, bits: int, _: object) -> Batch:
    with torch.inference_mode(False):
        return QuantizeCompressor(bits).batch([Segment("", 0, shape, 0)], dtype, device)
