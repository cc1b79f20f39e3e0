"""Low-bit quantisation with a scale for each row and each column."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import MIN_ELEMENTS, Packed
from lightning_distrain.compression.workspace import block_length, prepared, scratch
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count

FINE_ELEMENTS = 16384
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

    Tensors under ``fine_elements`` get four times the bits, up to 8. They cost few bytes, and under SGD it is their
    errors that do the harm.

    The payload is the codes, then the row and column scales (bfloat16). A byte holds one code from each of several
    long runs, so that packing is a few vector operations on whole words.
    """

    name = "quantize"
    # Feeding back all rounding noise would make the next gradient noisier, and Adam would take smaller steps.
    feedback_share = 0.5

    def __init__(self, bits: int = 2, min_elements: int = MIN_ELEMENTS, fine_elements: int = FINE_ELEMENTS) -> None:
        super().__init__(min_elements)
        self.fine_elements = parse_count("compressor.fine_elements", fine_elements, minimum=0)
        self.bits = parse_count("compressor.bits", bits)
        if self.bits not in _STEP:
            raise ConfigurationError(f"compressor.bits must be one of {list(_STEP)}, got {bits!r}.")
        self._runs = 8 // self.bits
        self._top_code = 2**self.bits - 1

    def gentler(self) -> "QuantizeCompressor | None":
        return self.but(bits=2 * self.bits) if self.bits < 8 else None

    def for_tensor(self, like: Tensor) -> Self:
        return self.but(bits=min(8, 4 * self.bits)) if like.numel() < self.fine_elements else self

    def payload_bytes(self, shape: torch.Size) -> int:
        rows, columns = _matrix_shape(shape)
        return _WORD * math.ceil(rows * columns / (self._runs * _WORD)) + (rows + columns) * _SCALE_DTYPE.itemsize

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        matrix = _as_matrix(tensor, "padded", keep_values=True)
        frame = prepared(_Frame, matrix, self.bits)
        blocks, (words, stored) = frame.split(matrix), frame.parts(payload)
        stored.copy_(self._fit_scales(blocks, frame))
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        frame.scales.copy_(stored).clamp_min_(_SMALLEST_SCALE).reciprocal_()
        for block, (work, codes, row_inverse) in zip(blocks, frame.blocks, strict=True):
            torch.mul(block, row_inverse, out=work)
            torch.addcmul(frame.middle, work, frame.columns, out=work).clamp_(0, self._top_code)
            # Only the conversion to signed bytes is vectorised.
            codes.copy_(work.floor_().sub_(128) if self.bits == 8 else work)
        frame.padding.zero_()
        words.copy_(frame.runs[0])
        for index, run in enumerate(frame.runs[1:], start=1):
            words.add_(run, alpha=1 << (index * self.bits))
        if subtract:
            self._spread(stored, frame, [(matrix, -1.0, True)])
            _write_back(matrix, tensor)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        matrix = _as_matrix(total, "padded", keep_values=add)
        self._spread(*self._open(payload, matrix), [(matrix, alpha, add)])
        _write_back(matrix, total)

    def unpack_own(self, payload: Tensor, total: Tensor, alpha: float, add: bool, residual: Tensor) -> None:
        matrix, rest = _as_matrix(total, "padded", keep_values=add), _as_matrix(residual, "rest", keep_values=True)
        self._spread(*self._open(payload, matrix), [(rest, -1.0, True), (matrix, alpha, add)])
        _write_back(matrix, total)
        _write_back(rest, residual)

    def _fit_scales(self, blocks: Sequence[Tensor], frame: "_Frame") -> Tensor:
        columns = frame.columns.zero_()
        for block, (work, _, sums) in zip(blocks, frame.blocks, strict=True):
            torch.sum(torch.abs(block, out=work), 1, keepdim=True, out=sums)
            columns.addmm_(sums.add(_SMALLEST_SCALE).reciprocal_().T, work)
        # The row scales are sums, not means, so the column scales are divided to make up for that.
        columns.div_(columns.sum().clamp_min_(_SMALLEST_SCALE).div_(_STEP[self.bits]))
        return frame.scales.clamp_max_(_LARGEST_SCALE)

    def _open(self, payload: Tensor, matrix: Tensor) -> tuple[Tensor, "_Frame"]:
        """Unpack the payload's codes into a frame, and return the stored scales and that frame."""
        frame = prepared(_Frame, matrix, self.bits)
        words, stored = frame.parts(payload)
        torch.bitwise_right_shift(words, frame.shifts, out=frame.words)
        if self.bits < 8:
            frame.words.bitwise_and_(self._top_code * 0x01010101)
        return stored, frame

    def _spread(self, stored: Tensor, frame: "_Frame", targets: list[tuple[Tensor, float, bool]]) -> None:
        """Decode the frame's codes once, and apply them to each target, which is ``(matrix, alpha, add)``."""
        frame.scales.copy_(stored)
        offsets = frame.columns * (0.5 if self.bits == 8 else -self._top_code / 2)
        by_block = zip(frame.blocks, *(frame.split(matrix) for matrix, _, _ in targets), strict=True)
        for (work, codes, row_scales), *blocks in by_block:
            torch.addcmul(offsets, work.copy_(codes), frame.columns, out=work)
            for block, (_, alpha, add) in zip(blocks, targets, strict=True):
                if add:
                    block.addcmul_(work, row_scales * alpha)
                else:
                    torch.mul(work, row_scales * alpha, out=block)


class _Frame:
    """The scratch memory for a matrix of one shape, with all the views of it that packing and unpacking need."""

    def __init__(self, matrix: Tensor, bits: int) -> None:
        (rows, columns), runs = matrix.shape, 8 // bits
        self._length = block_length(matrix)
        word_count = math.ceil(rows * columns / (runs * _WORD))
        self._part_bytes = [word_count * _WORD, (rows + columns) * _SCALE_DTYPE.itemsize]
        self.words = scratch("codes", runs * word_count, matrix, torch.int32).view(runs, word_count)
        """The unpacked codes, one in each byte."""
        self.runs = self.words.unbind()
        self.shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=matrix.device)[:, None]
        codes, self.padding = self.words.view(torch.int8).view(-1).tensor_split([rows * columns])
        self.scales = matrix.new_empty(rows + columns)
        self.columns = self.scales[None, rows:]
        self.middle = torch.full_like(self.columns, 2**bits / 2)
        work = scratch("block", self._length * columns, matrix).view(self._length, columns)
        by_row = zip(self.split(codes.view(rows, columns)), self.split(self.scales[:rows, None]), strict=True)
        self.blocks = [(work[: len(block_codes)], block_codes, row_scales) for block_codes, row_scales in by_row]

    def split(self, matrix: Tensor) -> Sequence[Tensor]:
        return (matrix,) if matrix.shape[0] == self._length else matrix.split(self._length)

    def parts(self, payload: Tensor) -> tuple[Tensor, Tensor]:
        words, scales = payload.split_with_sizes(self._part_bytes)
        return words.view(torch.int32), scales.view(_SCALE_DTYPE)


@lru_cache(maxsize=4096)
def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    """Return the rows and columns to use: near a square for a thin tensor, whose scales would outweigh its codes."""
    rows, count = shape[0] if shape else 1, shape.numel()
    if min(rows, count // rows) >= _SHORTEST_SIDE:
        return rows, count // rows
    side = math.isqrt(count)
    columns = next((width for width in range(side, max(side // 2, side - 64), -1) if count % width == 0), side)
    return math.ceil(count / columns), columns


def _as_matrix(tensor: Tensor, purpose: str, keep_values: bool) -> Tensor:
    """Return ``tensor`` in the shape that ``_matrix_shape`` gives: a view if it fits exactly, or else a padded copy."""
    rows, columns = _matrix_shape(tensor.shape)
    if tensor.shape == (rows, columns):
        return tensor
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
