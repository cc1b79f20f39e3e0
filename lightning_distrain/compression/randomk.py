"""Sends entries that are chosen without looking at them, the same on every worker."""

import copy
import math
import random
from typing import Self

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import MIN_ELEMENTS, BuiltIn
from lightning_distrain.parsing import parse_positive


class RandomKCompressor(BuiltIn):
    """Sends a share of each tensor's entries, exactly and without their positions, so payloads can be summed.

    Entries are drawn without replacement: each is sent once in every sweep of ``1 / density`` updates.
    """

    name = "randomk"
    summable = True

    def __init__(self, density: float = 0.1, min_elements: int = MIN_ELEMENTS) -> None:
        super().__init__(min_elements)
        self.density = parse_positive("compressor.density", density, maximum=1)
        self._update = 0

    def gentler(self) -> Self | None:
        return self.but(density=2 * self.density) if self.density < 0.5 else None

    def at_update(self, update: int) -> Self:
        moved = copy.copy(self)
        moved._update = update
        return moved

    def encode(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1).index_select(0, self._positions(tensor))

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        decoded = like.new_zeros(like.shape)
        self.add_decoded(payload, decoded, 1.0)
        return decoded

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        positions = self._positions(total)
        self.check_length(payload, len(positions), total)
        total.view(-1).index_add_(0, positions, payload, alpha=alpha)

    def _positions(self, tensor: Tensor) -> Tensor:
        """Return this update's part of a walk that visits each entry once. A random stride saves a permutation."""
        size = tensor.numel()
        count = math.ceil(self.density * size)
        sweep, stretch = divmod(self._update, math.ceil(size / count))
        draw = random.Random(sweep).random  # The one method whose sequence Python promises to keep.
        stride = 1 + int(draw() * min(size, 2**62 // size))
        while math.gcd(stride, size) != 1:
            stride += 1
        start = (int(draw() * size) + stretch * count * stride) % size
        return torch.arange(count, device=tensor.device).mul_(stride).add_(start).remainder_(size)
