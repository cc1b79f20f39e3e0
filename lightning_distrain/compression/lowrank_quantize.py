"""Sends a low-rank approximation and the quantised remainder."""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.powersgd import as_matrix_shape, factorise, parse_rank
from lightning_distrain.compression.quantize import FINE_ELEMENTS, QuantizeCompressor
from lightning_distrain.compression.workspace import scratch

_TOP_CODE = 127
_SCALE_BYTES = 8


class LowRankQuantizeCompressor(Packed):
    """Sends a matrix's strongest directions, which hold much of a gradient, so that one bit is enough for the rest.

    The payload is a scale for each direction (float64), both factors (int8), padding, then the remainder's payload.
    """

    name = "lowrank_quantize"
    feedback_share = QuantizeCompressor.feedback_share

    def __init__(
        self, rank: int = 1, bits: int = 1, min_elements: int = 128, fine_elements: int = FINE_ELEMENTS
    ) -> None:
        super().__init__(min_elements)
        self._remainder = QuantizeCompressor(bits, 0, fine_elements)
        self.rank, self.bits = parse_rank(rank), self._remainder.bits
        self.fine_elements = self._remainder.fine_elements

    def gentler(self) -> Self | None:
        return self.but(bits=2 * self.bits) if self.bits < 8 else None

    def for_tensor(self, like: Tensor) -> Self:
        return self._finer if like.numel() < self.fine_elements else self

    @cached_property
    def _finer(self) -> Self:
        return self.but(bits=self._remainder.finer.bits)

    def payload_bytes(self, shape: torch.Size) -> int:
        return self._factor_bytes(shape) + self._remainder.payload_bytes(shape)

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        if start := self._factor_bytes(tensor.shape):
            if not subtract:
                tensor = scratch("remainder", tensor.numel(), tensor).view(tensor.shape).copy_(tensor)
            matrix = tensor.view(as_matrix_shape(tensor.shape))
            self._write_factors(matrix, payload[:start].zero_())
            matrix.addmm_(*self._read_factors(payload, matrix), alpha=-1)
        self._remainder.pack(tensor, payload[start:], subtract)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        start = self._factor_bytes(total.shape)
        self._remainder.unpack(payload[start:], total, alpha, add)
        if start:
            matrix = total.view(as_matrix_shape(total.shape))
            matrix.addmm_(*self._read_factors(payload, matrix), alpha=alpha)

    def _factor_bytes(self, shape: torch.Size) -> int:
        """Return the padded size of the factors, or 0 to leave them out if they would take a bit or more per entry."""
        length = self.rank * (_SCALE_BYTES + sum(as_matrix_shape(shape)))
        return length + -length % 8 if 8 * length < shape.numel() else 0

    def _write_factors(self, matrix: Tensor, payload: Tensor) -> None:
        scales, *stored = self._parts(payload, matrix)
        scales.fill_(1)
        for factor, codes in zip(factorise(matrix, self.rank), stored, strict=True):
            step = factor.abs().amax(1, keepdim=True).div_(_TOP_CODE).clamp_min_(torch.finfo(matrix.dtype).tiny)
            codes.copy_((factor / step).round_())
            scales.mul_(step)

    def _read_factors(self, payload: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        scales, left, right = (part.to(matrix.dtype) for part in self._parts(payload, matrix))
        return left.T, right.mul_(scales)

    def _parts(self, payload: Tensor, matrix: Tensor) -> list[Tensor]:
        lengths = [self.rank * length for length in (_SCALE_BYTES, *matrix.shape)]
        parts = zip(payload[: sum(lengths)].split(lengths), (torch.float64, torch.int8, torch.int8), strict=True)
        return [part.view(dtype).view(self.rank, -1) for part, dtype in parts]
