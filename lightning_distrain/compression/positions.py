"""Finds the large entries of a vector, and writes their positions in few bytes."""

import numpy as np
import torch
from torch import Tensor

from lightning_distrain.compression.workspace import block_length, scratch


def positions_from(flat: Tensor, threshold: float) -> Tensor:
    """Return the ascending positions of entries that are NaN or reach ``threshold`` in magnitude. Waits for a GPU."""
    if not flat.is_cpu:
        return (flat.abs() < threshold).logical_not_().nonzero().view(-1)
    # NumPy compares and searches several times faster than torch.
    length, found = block_length(flat), []
    values, work = flat.detach().numpy(), scratch("block", length, flat).numpy()
    mask = scratch("mask", length, flat, torch.bool).numpy()
    limit = min(threshold, torch.finfo(flat.dtype).max)
    for start in range(0, len(values), length):
        block = values[start : start + length]
        small = np.less(np.abs(block, out=work[: len(block)]), limit, out=mask[: len(block)])
        found.append(np.flatnonzero(np.logical_not(small, out=small)) + start)
    positions = np.concatenate(found)
    # An empty array has a stride of 0, which torch cannot view as bytes.
    return torch.from_numpy(positions) if len(positions) else flat.new_empty(0, dtype=torch.long)


class PositionCode:
    """The Elias-Fano code for ``count`` ascending positions below ``size``.

    The low bytes of each position are stored as they are. The high part of the i-th sets bit high + i of a bitmap.
    At a density of 1% that is 9.4 bits for each position.
    """

    def __init__(self, count: int, size: int) -> None:
        def bitmap_bytes(low_bytes: int) -> int:
            return (count + (size >> 8 * low_bytes) + 7) // 8

        self._count = count
        self._low_bytes = min(range(4), key=lambda low_bytes: count * low_bytes + bitmap_bytes(low_bytes))
        self.nbytes = count * self._low_bytes + bitmap_bytes(self._low_bytes)

    def write(self, positions: Tensor, out: Tensor) -> None:
        lows, bitmap = self._parts(out)
        for index, low in enumerate(lows):
            low.copy_((positions >> 8 * index).bitwise_and_(255))
        bits = (positions >> 8 * self._low_bytes).add_(torch.arange(self._count, device=out.device))
        bitmap.zero_().index_add_(0, bits >> 3, 1 << (bits & 7).to(torch.uint8))

    def read(self, data: Tensor) -> Tensor:
        lows, bitmap = self._parts(data)
        bits = (bitmap[:, None] >> torch.arange(8, dtype=torch.uint8, device=data.device)).bitwise_and_(1)
        positions = torch.nonzero_static(bits.view(-1), size=self._count).view(-1)
        # A worker without data sends only zeros.
        positions.sub_(torch.arange(self._count, device=data.device)).clamp_min_(0)
        for index in reversed(range(self._low_bytes)):
            positions.mul_(256).add_(lows[index])
        return positions

    def _parts(self, data: Tensor) -> tuple[Tensor, Tensor]:
        split = self._count * self._low_bytes
        return data[:split].view(self._low_bytes, self._count), data[split:]
