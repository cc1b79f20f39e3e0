"""Split a bucket's tensors into pieces, and lay out their payloads in a message."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 8
# In smaller pieces, the scales would take too much of the payload.
_FEWEST_ROWS, _FEWEST_ENTRIES = 16, 1024


class Piece(NamedTuple):
    name: str
    rows: slice | None
    """The rows of the tensor that belong to this piece, or None for all of it."""
    shape: torch.Size

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else _by_rows(tensor)[self.rows]


def deal(templates: Mapping[str, Tensor], owners: int) -> list[list[Piece]]:
    """Split the tensors, between rows, into ``owners`` consecutive shards of about equal size."""
    total, offset = sum(like.numel() for like in templates.values()), 0
    shards: list[list[Piece]] = [[] for _ in range(owners)]
    for name, like in templates.items():
        matrix = _by_rows(torch.empty(like.shape, device="meta"))
        rows, grain = len(matrix), _FEWEST_ROWS if matrix.dim() > 1 else _FEWEST_ENTRIES
        ideal = [(total * owner / owners - offset) * rows / like.numel() for owner in range(1, owners)]
        rounded = [max(0, round(cut / grain) * grain) for cut in ideal]
        cuts = [rows if cut > rows - grain and exact > 0 else cut for cut, exact in zip(rounded, ideal, strict=True)]
        for shard, (start, stop) in zip(shards, itertools.pairwise([0, *cuts, rows]), strict=True):
            if stop - start == rows:
                shard.append(Piece(name, None, like.shape))
            elif start < stop:
                shard.append(Piece(name, slice(start, stop), matrix[start:stop].shape))
        offset += like.numel()
    return shards


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 1 and tensor.shape[0] >= _FEWEST_ROWS else tensor.view(-1)


class Layout:
    """The aligned positions of the parts of a message."""

    def __init__(self, lengths: list[int]) -> None:
        self._spans = [span for length in lengths for span in (length, -length % _ALIGNMENT)]
        self.nbytes = sum(self._spans)

    def parts(self, message: Tensor) -> tuple[Tensor, ...]:
        return message.split(self._spans)[::2] if self._spans else ()
