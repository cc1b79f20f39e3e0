"""Sends a fixed number of the largest entries."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_distrain.compression.built_in import MIN_ELEMENTS, Packed
from lightning_distrain.compression.positions import PositionCode, positions_from
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count, parse_positive

_RANGE_BYTES = 16
_TOP_CODE = 127
_SAMPLE_HITS = 200


class TopKCompressor(Packed):
    """Sends each tensor's largest entries: a share of them (``density``, by default 1%) or a ``count``.

    The payload is the least magnitude and the distance between levels (float64), a byte for each value, and the
    positions. A value's byte is its level, inverted if the value is negative.
    """

    name = "topk"
    shardable = False

    def __init__(
        self, density: float | None = None, count: int | None = None, min_elements: int = MIN_ELEMENTS
    ) -> None:
        super().__init__(min_elements)
        if density is not None and count is not None:
            raise ConfigurationError("The topk compressor takes a density or a count, not both.")
        if density is None and count is None:
            density = 0.01
        self.density = None if density is None else parse_positive("compressor.density", density, maximum=1)
        self.count = None if count is None else parse_count("compressor.count", count)

    def gentler(self) -> "TopKCompressor | None":
        if self.density is None:
            return self.but(count=4 * (self.count or 0))
        return self.but(density=4 * self.density) if self.density <= 0.25 else None

    def payload_bytes(self, shape: torch.Size) -> int:
        count = self._count_for(shape.numel())
        return _RANGE_BYTES + count + PositionCode(count, shape.numel()).nbytes

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        flat = tensor.view(-1)
        count = self._count_for(flat.numel())
        positions = _largest(flat, count)
        values = flat.index_select(0, positions)
        magnitudes = values.abs()
        least, most = torch.aminmax(magnitudes)
        step = (most - least) / _TOP_CODE
        levels = magnitudes.sub_(least).div_(step.clamp_min(torch.finfo(flat.dtype).tiny)).round_()
        payload[:_RANGE_BYTES].view(torch.float64).copy_(torch.stack([least, step]))
        _codes(payload, count).copy_(torch.where(values < 0, -1 - levels, levels))
        PositionCode(count, flat.numel()).write(positions, payload[_RANGE_BYTES + count :])
        if subtract:
            flat.index_add_(0, positions, _values(payload, count, flat.dtype), alpha=-1)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        flat = total.view(-1) if add else total.view(-1).zero_()
        count = self._count_for(flat.numel())
        positions = PositionCode(count, flat.numel()).read(payload[_RANGE_BYTES + count :])
        flat.index_add_(0, positions, _values(payload, count, flat.dtype), alpha=alpha)

    def _count_for(self, size: int) -> int:
        return min(size, self.count or math.ceil((self.density or 0) * size))


def _codes(payload: Tensor, count: int) -> Tensor:
    return payload[_RANGE_BYTES : _RANGE_BYTES + count].view(torch.int8)


def _values(payload: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    least, step = payload[:_RANGE_BYTES].view(torch.float64).to(dtype)
    centred = _codes(payload, count).to(dtype).add_(0.5)
    return centred.abs().sub_(0.5).mul_(step).add_(least).copysign_(centred)


def _largest(flat: Tensor, count: int) -> Tensor:
    """Return the ascending positions of the ``count`` largest magnitudes. NaN counts as the largest."""
    if not flat.is_cpu:
        return flat.abs().topk(count, sorted=False).indices.sort().values
    candidates = _candidates(flat, count)
    magnitudes = np.abs(flat.detach().numpy()[candidates])
    chosen = np.argpartition(magnitudes, len(candidates) - count)[-count:]
    return torch.from_numpy(candidates[np.sort(chosen)])


def _candidates(flat: Tensor, count: int) -> np.ndarray:
    """Return positions that include the ``count`` largest entries and few others, by a threshold from a sample."""
    stride = max(16, count // _SAMPLE_HITS) | 1
    sample = np.sort(np.abs(flat.detach().numpy()[::stride]))
    tiny = torch.finfo(flat.dtype).tiny
    hits = math.ceil(1.25 * count / stride) + 4
    while True:
        threshold = max(tiny, float(sample[-hits])) if hits <= len(sample) else tiny
        found = positions_from(flat, threshold).numpy()
        if len(found) >= count:
            return found
        if threshold == tiny:
            return np.union1d(found, np.arange(count))
        hits *= 4
