"""Low-bit quantisation with a scale for each row and each column."""

import math
from collections.abc import Iterator
from functools import lru_cache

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
_WORD = 4


class QuantizeCompressor(Packed):
    """Rounds each entry of a matrix to one of ``2 ** bits`` evenly spaced levels around zero.

    The spacing at (i, j) is ``row[i] * column[j]``, fitted to the mean magnitudes. Adam divides each entry by its
    own typical size, so an error that is small beside the whole tensor can still ruin a quiet row or column.

    The payload is the codes, then the row and column scales (bfloat16). A byte holds one code from each of several
    long runs, so that packing is a few vector operations on whole words.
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
        return _WORD * math.ceil(rows * columns / (self._runs * _WORD)) + (rows + columns) * _SCALE_DTYPE.itemsize

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        matrix = _as_matrix(tensor, "padded", keep_values=True)
        rows, columns = matrix.shape
        words, stored = _parts(payload, matrix)
        stored.copy_(self._fit_scales(matrix))
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        inverse = stored.to(matrix.dtype).clamp_min_(_SMALLEST_SCALE).reciprocal_()
        middle, column_inverse = matrix.new_full((columns,), (self._top_code + 1) / 2), inverse[rows:]
        runs = scratch("codes", self._runs * words.numel(), words).view(self._runs, -1)
        codes = runs.view(torch.int8).view(-1)
        codes[rows * columns :].zero_()
        by_row = codes[: rows * columns].view(rows, columns), inverse[:rows, None]
        for work, block, block_codes, row_inverse in _blocks(matrix, *by_row):
            torch.mul(block, row_inverse, out=work)
            torch.addcmul(middle, work, column_inverse, out=work).clamp_(0, self._top_code)
            # Only the conversion to signed bytes is vectorised.
            block_codes.copy_(work.floor_().sub_(128) if self.bits == 8 else work)
        first, *others = runs
        words.copy_(first)
        for index, run in enumerate(others, start=1):
            words.add_(run, alpha=1 << (index * self.bits))
        if subtract:
            self._spread(payload, runs, [(matrix, -1.0, True)])
            _write_back(matrix, tensor)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        matrix = _as_matrix(total, "padded", keep_values=add)
        self._spread(payload, self._runs_of(payload, matrix), [(matrix, alpha, add)])
        _write_back(matrix, total)

    def unpack_own(self, payload: Tensor, total: Tensor, alpha: float, add: bool, residual: Tensor) -> None:
        matrix, rest = _as_matrix(total, "padded", keep_values=add), _as_matrix(residual, "rest", keep_values=True)
        self._spread(payload, self._runs_of(payload, matrix), [(rest, -1.0, True), (matrix, alpha, add)])
        _write_back(matrix, total)
        _write_back(rest, residual)

    def _spread(self, payload: Tensor, runs: Tensor, targets: list[tuple[Tensor, float, bool]]) -> None:
        """Decodes once for several matrices, each with its ``alpha`` and ``add``."""
        matrices = [matrix for matrix, _, _ in targets]
        rows, columns = matrices[0].shape
        scales = _parts(payload, matrices[0])[1].to(matrices[0].dtype)
        column_scales = scales[rows:]
        offsets = column_scales * (0.5 if self.bits == 8 else -self._top_code / 2)
        codes = runs.view(torch.int8).view(-1)[: rows * columns].view(rows, columns)
        for work, *blocks, block_codes, row_scales in _blocks(*matrices, codes, scales[:rows, None]):
            torch.addcmul(offsets, work.copy_(block_codes), column_scales, out=work)
            for block, (_, alpha, add) in zip(blocks, targets, strict=True):
                if add:
                    block.addcmul_(work, row_scales * alpha)
                else:
                    torch.mul(work, row_scales * alpha, out=block)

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

    def _runs_of(self, payload: Tensor, matrix: Tensor) -> Tensor:
        """Words with one code in each byte."""
        words = _parts(payload, matrix)[0]
        if self.bits == 8:
            return words
        runs = scratch("codes", self._runs * words.numel(), words).view(self._runs, -1)
        shifts = torch.arange(0, 8, self.bits, dtype=words.dtype, device=words.device)
        return torch.bitwise_right_shift(words, shifts[:, None], out=runs).bitwise_and_(self._top_code * 0x01010101)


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
    return payload[:-scale_bytes].view(torch.int32), payload[-scale_bytes:].view(_SCALE_DTYPE)


@lru_cache(maxsize=4096)
def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    """The tensor's own rows; for a vector or a thin matrix, whose scales would outweigh its codes, a square."""
    rows, count = shape[0] if shape else 1, shape.numel()
    if min(rows, count // rows) >= _SHORTEST_SIDE:
        return rows, count // rows
    side = math.isqrt(count)
    columns = next((width for width in range(side, max(side // 2, side - 64), -1) if count % width == 0), side)
    return math.ceil(count / columns), columns


def _as_matrix(tensor: Tensor, purpose: str, keep_values: bool) -> Tensor:
    """A view, or where no square fits, a padded copy."""
    rows, columns = _matrix_shape(tensor.shape)
    if rows * columns == tensor.numel():
        return tensor.view(rows, columns)
    padded = scratch(purpose, rows * columns, tensor)
    if keep_values:
        padded[: tensor.numel()].copy_(tensor.view(-1))
        padded[tensor.numel() :].zero_()
    return padded.view(rows, columns)


def _write_back(matrix: Tensor, tensor: Tensor) -> None:
    if matrix.numel() != tensor.numel():
        tensor.view(-1).copy_(matrix.view(-1)[: tensor.numel()])
