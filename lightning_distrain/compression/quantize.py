"""Low-bit quantisation with a scale for each row and each column."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import MIN_ELEMENTS, Packed
from lightning_distrain.compression.workspace import block_length, scratch
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count

# The distance between levels, in units of an entry's expected magnitude.
_STEP = {1: 2.0, 2: 1.0, 4: 0.45, 8: 0.1}
_SCALE_DTYPE = torch.bfloat16
_SMALLEST_SCALE = 1e-30
_LARGEST_SCALE = 1e37
_SHORTEST_SIDE = 16


class QuantizeCompressor(Packed):
    """Rounds each entry of a matrix to one of ``2 ** bits`` evenly spaced levels around zero.

    The spacing at (i, j) is ``row[i] * column[j]``, fitted to the mean magnitudes. Adam divides each entry by its
    own typical size, so an error that is small beside the whole tensor can still ruin a quiet row or column.

    The payload is the row scales, the column scales (both bfloat16), then the codes. A byte holds one code from each
    of several long runs, so that packing is a few vector operations.
    """

    name = "quantize"
    # Rounding noise that comes back whole makes the next gradient noisier, and Adam then takes smaller steps.
    feedback_share = 0.5

    def __init__(self, bits: int = 2, min_elements: int = MIN_ELEMENTS) -> None:
        super().__init__(min_elements)
        self.bits = parse_count("compressor.bits", bits)
        if self.bits not in _STEP:
            raise ConfigurationError(f"compressor.bits must be one of {list(_STEP)}, got {bits!r}.")
        self._runs = 8 // self.bits
        self._top_code = 2**self.bits - 1

    def gentler(self) -> "QuantizeCompressor | None":
        return self.but(bits=2 * self.bits) if self.bits < 8 else None

    def payload_bytes(self, shape: torch.Size) -> int:
        rows, columns = _matrix_shape(shape)
        return (rows + columns) * _SCALE_DTYPE.itemsize - (-rows * columns // self._runs)

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        matrix = _as_matrix(tensor, keep_values=True)
        rows, columns = matrix.shape
        stored, packed = _parts(payload, matrix)
        stored.copy_(self._fit_scales(matrix))
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        scales = stored.to(matrix.dtype)
        inverse = scales.clamp_min(_SMALLEST_SCALE).reciprocal_()
        column_scales, column_inverse = scales[rows:], inverse[rows:]
        middle = matrix.new_full((columns,), (self._top_code + 1) / 2)

        codes = scratch("codes", self._runs * packed.numel(), matrix, torch.int8)
        codes[rows * columns :].zero_()
        by_row = codes[: rows * columns].view(rows, columns), scales[:rows, None], inverse[:rows, None]
        for work, block, block_codes, row_scales, row_inverse in _blocks(matrix, *by_row):
            torch.mul(block, row_inverse, out=work)
            torch.addcmul(middle, work, column_inverse, out=work).clamp_(0, self._top_code)
            # Only the conversion to signed bytes is vectorised.
            block_codes.copy_(work.floor_().sub_(128) if self.bits == 8 else work)
            if subtract:
                levels = work.add_(0.5) if self.bits == 8 else work.floor_().sub_(self._top_code / 2)
                block.addcmul_(levels.mul_(row_scales), column_scales, value=-1)

        first, *others = codes.view(self._runs, -1)
        packed.copy_(first)
        for index, run in enumerate(others, start=1):
            packed.view(torch.uint8).add_(run.view(torch.uint8), alpha=1 << (index * self.bits))
        if subtract:
            _write_back(matrix, tensor)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        matrix = _as_matrix(total, keep_values=add)
        rows, columns = matrix.shape
        stored, codes = _parts(payload, matrix)
        scales = stored.to(matrix.dtype)
        if self.bits < 8:
            codes, alpha = self._half_steps(codes), alpha / 2
        column_scales = scales[rows:] * alpha
        by_row = codes[: rows * columns].view(rows, columns), scales[:rows, None]
        for work, block, block_codes, row_scales in _blocks(matrix, *by_row):
            levels = (work if add else block).copy_(block_codes)
            if self.bits == 8:
                levels.add_(0.5)
            levels.mul_(row_scales)
            if add:
                block.addcmul_(levels, column_scales)
            else:
                levels.mul_(column_scales)
        _write_back(matrix, total)

    def _fit_scales(self, matrix: Tensor) -> Tensor:
        rows, columns = matrix.shape
        scales = matrix.new_zeros(rows + columns)
        row_scales, column_scales = scales[:rows], scales[rows:]
        for work, block, sums in _blocks(matrix, row_scales):
            torch.sum(torch.abs(block, out=work), 1, out=sums)
            column_scales.addmv_(work.T, sums.add(_SMALLEST_SCALE).reciprocal_())
        row_scales.div_(columns)
        column_scales.div_(column_scales.mean().clamp_min_(_SMALLEST_SCALE).div_(_STEP[self.bits]))
        return scales.clamp_max_(_LARGEST_SCALE)

    def _half_steps(self, packed: Tensor) -> Tensor:
        """Each entry's signed distance from zero, in half steps."""
        runs = scratch("codes", self._runs * packed.numel(), packed).view(self._runs, -1)
        shifts = torch.arange(0, 8, self.bits, dtype=torch.int8, device=packed.device)
        torch.bitwise_right_shift(packed, shifts[:, None], out=runs).bitwise_and_(self._top_code)
        return runs.add_(runs).sub_(self._top_code).view(-1)


def _blocks(matrix: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Scratch memory, a block of the matrix, and the same rows of the other tensors."""
    (rows, columns), length = matrix.shape, block_length(matrix)
    work = scratch("block", length * columns, matrix).view(length, columns)
    if length == rows:
        yield work, matrix, *by_row
        return
    for parts in zip(*(tensor.split(length) for tensor in (matrix, *by_row)), strict=True):
        yield work if parts[0].shape[0] == length else work[: parts[0].shape[0]], *parts


def _parts(payload: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale_bytes = sum(matrix.shape) * _SCALE_DTYPE.itemsize
    return payload[:scale_bytes].view(_SCALE_DTYPE), payload[scale_bytes:].view(torch.int8)


def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    """The tensor's own rows; for a vector or a thin matrix, whose scales would outweigh its codes, a square."""
    rows, count = shape[0] if shape else 1, shape.numel()
    if min(rows, count // rows) >= _SHORTEST_SIDE:
        return rows, count // rows
    side = math.isqrt(count)
    columns = next((width for width in range(side, max(side // 2, side - 64), -1) if count % width == 0), side)
    return math.ceil(count / columns), columns


def _as_matrix(tensor: Tensor, keep_values: bool) -> Tensor:
    """A view, or where no square fits, a padded copy."""
    rows, columns = _matrix_shape(tensor.shape)
    if rows * columns == tensor.numel():
        return tensor.view(rows, columns)
    padded = scratch("padded", rows * columns, tensor)
    if keep_values:
        padded[: tensor.numel()].copy_(tensor.view(-1))
        padded[tensor.numel() :].zero_()
    return padded.view(rows, columns)


def _write_back(matrix: Tensor, tensor: Tensor) -> None:
    if matrix.numel() != tensor.numel():
        tensor.view(-1).copy_(matrix.view(-1)[: tensor.numel()])
