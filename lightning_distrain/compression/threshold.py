"""Sends only the large entries."""

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import BuiltIn
from lightning_distrain.compression.positions import positions_from
from lightning_distrain.parsing import parse_positive


class ThresholdCompressor(BuiltIn):
    """Sends, exactly, each entry whose magnitude is at least ``threshold``.

    The payload is the values followed by their positions, or a dense tensor if that would take no more bytes.
    """

    name = "threshold"

    def __init__(self, threshold: float, min_elements: int = 0) -> None:
        super().__init__(min_elements)
        self.threshold = parse_positive("compressor.threshold", threshold)

    def gentler(self) -> "ThresholdCompressor":
        return self.but(threshold=self.threshold / 2)

    def encode(self, tensor: Tensor) -> Tensor:
        flat = tensor.view(-1)
        positions = positions_from(flat, self.threshold).to(_position_dtype(flat))
        if len(positions) * (flat.itemsize + positions.itemsize) >= flat.nbytes:
            return (flat * (flat.abs() >= self.threshold)).view(torch.uint8)
        return torch.cat([flat[positions].view(torch.uint8), positions.view(torch.uint8)])

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        decoded = like.new_zeros(like.shape)
        self.add_decoded(payload, decoded, 1.0)
        return decoded

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        flat = total.view(-1)
        position_dtype = _position_dtype(flat)
        count, excess = divmod(len(payload), flat.itemsize + position_dtype.itemsize)
        if len(payload) == flat.nbytes:
            flat.add_(payload.view(flat.dtype), alpha=alpha)
        elif excess or len(payload) > flat.nbytes:
            raise ValueError(f"{len(payload)} bytes are no threshold payload for the shape {tuple(total.shape)}.")
        elif count:
            values, positions = payload.tensor_split([count * flat.itemsize])
            flat.index_add_(0, positions.clone().view(position_dtype).long(), values.view(flat.dtype), alpha=alpha)


def _position_dtype(flat: Tensor) -> torch.dtype:
    return torch.int32 if len(flat) <= 2**31 else torch.int64
