"""The quantiser's payload, which all kernels read and write.

An entry is ``(code - top / 2) * (row scale * column scale)``, where ``top`` is the largest code. The payload has the
codes in row-major order, with the earlier ones in a byte's lower bits, and padded to whole words. The row scales and
the column scales follow, in bfloat16.

Every kernel decodes with the same roundings, so that workers with unlike kernels keep equal weights.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from lightning_distrain.compression.batch import Batch, Segment

STEPS = {1: 2.0, 2: 1.0, 4: 0.45, 8: 0.1}
"""For each number of bits, the distance between levels, in units of an entry's expected magnitude."""
FEEDBACK_SHARE = 0.5
"""Feeding back all rounding noise would make the next gradient noisier, and Adam would take smaller steps."""
SMALLEST_SCALE = 1e-30
LARGEST_SCALE = 1e37
_SHORTEST_SIDE = 16
_WORD_BITS = 32


class Matrix(NamedTuple):
    """The shape in which a tensor is quantised. Zeros fill the last row, if the tensor has too few entries."""

    rows: int
    columns: int
    entries: int
    code_bytes: int

    @property
    def payload_bytes(self) -> int:
        return self.code_bytes + (self.rows + self.columns) * torch.bfloat16.itemsize


@lru_cache(maxsize=4096)
def matrix_for(shape: torch.Size, bits: int) -> Matrix:
    """Return the matrix for this shape: near a square for a thin tensor, whose scales would outweigh its codes."""
    rows, count = shape[0] if shape else 1, shape.numel()
    columns = count // rows
    if min(rows, columns) < _SHORTEST_SIDE:
        side = math.isqrt(count)
        columns = next((width for width in range(side, max(side // 2, side - 64), -1) if count % width == 0), side)
        rows = math.ceil(count / columns)
    return Matrix(rows, columns, count, math.ceil(rows * columns * bits / _WORD_BITS) * _WORD_BITS // 8)


class QuantizeBatch(Batch):
    """Quantises segments to ``bits``.

    A row's scale is the sum of its magnitudes. A column's scale is the mean, over the rows that are not zero, of its
    share of that sum, times the step.
    """

    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device, bits: int) -> None:
        super().__init__(sorted(segments, key=lambda segment: matrix_for(segment.shape, bits)), dtype, device)
        self.bits = bits
        self.matrices = [matrix_for(segment.shape, bits) for segment in self.segments]
