"""Low-bit quantisation with a scale for each row and each column."""

import math

import torch
from torch import Tensor

from lightning_distrain.compression.base import Compressor
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count

# The distance between levels, in units of an entry's expected magnitude.
_STEP = {1: 2.0, 2: 1.0, 4: 0.45}
_SCALE_DTYPE = torch.bfloat16
_SMALLEST_SCALE = 1e-30
_SHORTEST_SIDE = 16


class QuantizeCompressor(Compressor):
    """Rounds each entry of a matrix to one of ``2 ** bits`` evenly spaced levels around zero.

    The spacing at (i, j) is ``row[i] * column[j]``, fitted to the mean magnitudes. Adam divides each entry by its
    own typical size, so an error that is small beside the whole tensor can still ruin a quiet row or column.

    The payload is the row scales, the column scales (both bfloat16), then the packed codes.
    """

    fixed_size = True
    min_elements = 1024

    def __init__(self, bits: int = 2) -> None:
        self.bits = parse_count("compressor.bits", bits)
        if self.bits not in _STEP:
            raise ConfigurationError(f"compressor.bits must be one of {list(_STEP)}, got {bits!r}.")
        self._codes_per_byte = 8 // self.bits
        self._top_code = 2**self.bits - 1

    def encode(self, tensor: Tensor) -> Tensor:
        matrix = _as_matrix(tensor)
        work = matrix.abs()
        rows = work.mean(1)
        live = rows > _SMALLEST_SCALE
        columns = (torch.where(live, rows.reciprocal(), 0) @ work) / live.sum().clamp_min(1)
        largest = torch.finfo(_SCALE_DTYPE).max
        scales = torch.cat([(rows * live).clamp_max(largest), columns * _STEP[self.bits]]).to(_SCALE_DTYPE)

        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        inverse = scales.to(matrix.dtype).clamp_min(_SMALLEST_SCALE).reciprocal()
        torch.mul(matrix, inverse[: len(rows), None], out=work)
        torch.addcmul(work.new_full((), (self._top_code + 1) / 2), work, inverse[len(rows) :], out=work)
        work.clamp_(0, self._top_code)

        # A byte holds one code from each of several long runs, so that packing is a few vector operations.
        planes = work.new_empty((self._codes_per_byte, self._packed_length(matrix)), dtype=torch.int8)
        planes.view(-1)[: matrix.numel()].copy_(work.view(-1))
        planes.view(-1)[matrix.numel() :].zero_()
        packed, *others = planes.view(torch.uint8)
        for index, plane in enumerate(others, start=1):
            packed.add_(plane, alpha=1 << (index * self.bits))
        return torch.cat([scales.view(torch.uint8), packed])

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        decoded = like.new_zeros(like.shape)
        self.add_decoded(payload, decoded, 1.0)
        return decoded

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        rows, columns = _matrix_shape(total)
        scale_bytes = (rows + columns) * _SCALE_DTYPE.itemsize
        packed_length = math.ceil(rows * columns / self._codes_per_byte)
        if len(payload) != scale_bytes + packed_length:
            raise ValueError(f"{len(payload)} bytes are no {self!r} payload for the shape {tuple(total.shape)}.")
        scales = payload[:scale_bytes].view(_SCALE_DTYPE).to(total.dtype)
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=payload.device)
        codes = (payload[scale_bytes:] >> shifts[:, None]).bitwise_and_(self._top_code).view(torch.int8)
        half_steps = codes.add_(codes).sub_(self._top_code).view(-1)[: rows * columns].view(rows, columns)
        values = half_steps.to(total.dtype).mul_(scales[:rows, None] * (alpha / 2))
        if values.numel() == total.numel():
            total.view(rows, columns).addcmul_(values, scales[rows:])
        else:
            total.view(-1).add_(values.mul_(scales[rows:]).view(-1)[: total.numel()])

    def _packed_length(self, matrix: Tensor) -> int:
        return math.ceil(matrix.numel() / self._codes_per_byte)

    def __repr__(self) -> str:
        return f"quantize(bits={self.bits})"


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    """The tensor's own rows; for a vector or a thin matrix, whose scales would outweigh its codes, a square."""
    rows = len(tensor) if tensor.dim() else 1
    if min(rows, tensor.numel() // rows) >= _SHORTEST_SIDE:
        return rows, tensor.numel() // rows
    columns = math.isqrt(tensor.numel())
    return math.ceil(tensor.numel() / columns), columns


def _as_matrix(tensor: Tensor) -> Tensor:
    rows, columns = _matrix_shape(tensor)
    padding = rows * columns - tensor.numel()
    flat = torch.nn.functional.pad(tensor.view(-1), (0, padding)) if padding else tensor
    return flat.view(rows, columns)
