"""Split tensors, between their rows, into pieces that are encoded separately."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# In smaller pieces, the scales would take too much of the payload.
_FEWEST_ROWS, _FEWEST_ENTRIES = 16, 1024
# A larger piece would keep one thread of a CPU, or too few of a GPU's, busy for long.
_MOST_ENTRIES = 1 << 22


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


def segments(piece: Piece, like: Tensor, may_split: bool) -> Iterator[tuple[int, torch.Size]]:
    """Yield the first entry and the shape of the piece or, if it is large and ``may_split``, of each of its parts."""
    count = math.ceil(piece.shape.numel() / _MOST_ENTRIES) if may_split else 1
    if piece.rows is None and count == 1:
        yield 0, like.shape
        return
    matrix = _by_rows(torch.empty(like.shape, device="meta"))
    start, stop, _ = (piece.rows or slice(None)).indices(len(matrix))
    count = max(1, min(count, (stop - start) // _FEWEST_ROWS))
    for first, last in itertools.pairwise(start + (stop - start) * part // count for part in range(count + 1)):
        yield first * matrix[0].numel(), matrix[first:last].shape


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 1 and tensor.shape[0] >= _FEWEST_ROWS else tensor.view(-1)
