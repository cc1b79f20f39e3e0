"""A compressed reduce-scatter and all-gather, so that a worker's traffic does not grow with the number of workers."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain.comm.channel import Transfer
from lightning_distrain.compression.workspace import scratch
from lightning_distrain.sync.buckets import LABEL, Inputs
from lightning_distrain.sync.packed import Layout, PackedBucket

_WEIGHT_BYTES = 8
# Fewer rows, or entries of a vector, would be outweighed by their scales.
_FEWEST_ROWS, _FEWEST_ENTRIES = 16, 1024


class Piece(NamedTuple):
    name: str
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        return _by_rows(tensor)[self.rows]


def deal(likes: Mapping[str, Tensor], owners: int) -> list[list[Piece]]:
    """Each owner's pieces: a run of about equal length through the tensors, cut between rows."""
    total, offset = sum(like.numel() for like in likes.values()), 0
    shards: list[list[Piece]] = [[] for _ in range(owners)]
    for name, like in likes.items():
        matrix = _by_rows(torch.empty(like.shape, device="meta"))
        rows, grain = len(matrix), _FEWEST_ROWS if matrix.dim() > 1 else _FEWEST_ENTRIES
        ideal = [(total * owner / owners - offset) * rows / like.numel() for owner in range(1, owners)]
        rounded = [max(0, round(cut / grain) * grain) for cut in ideal]
        cuts = [rows if cut > rows - grain and exact > 0 else cut for cut, exact in zip(rounded, ideal, strict=True)]
        for shard, (start, stop) in zip(shards, itertools.pairwise([0, *cuts, rows]), strict=True):
            if start < stop:
                shard.append(Piece(name, slice(start, stop)))
        offset += like.numel()
    return shards


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 1 and tensor.shape[0] >= _FEWEST_ROWS else tensor.view(-1)


class _Messages(NamedTuple):
    """The second round runs the first backwards, through the same memory."""

    theirs: Tensor
    """One message for each other owner, end to end."""
    mine: Tensor
    """A row for each other worker, about this worker's shard."""
    by_owner: list[tuple[Tensor, ...]]
    """Each message's weight, then its payloads. This worker's own is the first row of ``mine``."""
    by_sender: list[tuple[Tensor, ...]]


class ShardedBucket(PackedBucket):
    """Each worker owns a shard. It gets the others' payloads for it, and sends their mean back, compressed again.

    Its own gradient for that shard never travels, so there its residual is free to hold what the second compression
    leaves out. That is kept times the number of workers: the workers' mean residual is then all that is unsent.
    Weights travel in the messages, as the second round may start before the header.
    """

    def _allocate(self) -> None:
        rank, size = self._channel.rank, self._channel.size
        self._shards = deal(self.likes, size)
        shapes = {name: torch.empty(like.shape, device="meta") for name, like in self.likes.items()}
        layouts = [
            Layout(
                [_WEIGHT_BYTES, *(self._compressor.payload_bytes(each.of(shapes[each.name]).shape) for each in shard)]
            )
            for shard in self._shards
        ]
        self._lengths = [layout.nbytes for layout in layouts]
        theirs = self._new_bytes(sum(self._lengths) - self._lengths[rank])
        mine = self._new_bytes(size - 1, self._lengths[rank])
        messages = list(theirs.split(self._lengths[:rank] + self._lengths[rank + 1 :]))
        messages.insert(rank, mine[0])
        by_owner = [layout.parts(message) for layout, message in zip(layouts, messages, strict=True)]
        self._messages = _Messages(theirs, mine, by_owner, list(map(layouts[rank].parts, mine)))
        self._results: dict[str, list[tuple[Piece, Tensor]]] = {name: [] for name in self.likes}
        for shard, (_, *payloads) in zip(self._shards, by_owner, strict=True):
            for piece, payload in zip(shard, payloads, strict=True):
                self._results[piece.name].append((piece, payload))

    def _send(self, inputs: Inputs) -> None:
        messages, rank = self._messages, self._channel.rank
        earlier = {name: self._feedback.current(name) for name in self.likes}
        corrected = {name: self._corrected(name, inputs, self._compressor.feedback_share) for name in self.likes}
        if not inputs.weight:
            messages.theirs.zero_()
        for owner, (weight, *payloads) in enumerate(messages.by_owner if inputs.weight else ()):
            if owner != rank:
                weight.view(torch.float64).fill_(inputs.weight)
                for piece, payload in zip(self._shards[owner], payloads, strict=True):
                    self._compressor.pack(piece.of(corrected[piece.name]), payload, subtract=True)
        first = self._channel.to_owners(messages.mine, messages.theirs, self._lengths, LABEL)
        self._transfer = self._link.relay(first, partial(self._reduce, messages, corrected, earlier, inputs.weight))

    def _reduce(
        self, messages: _Messages, corrected: dict[str, Tensor], earlier: dict[str, Tensor | None], weight: float
    ) -> Transfer:
        weights = messages.mine[:, :_WEIGHT_BYTES].view(torch.float64).flatten()
        weights = torch.cat([weights, weights.new_full((1,), weight)])
        mean_weight = weights.mean().clamp_min_(torch.finfo(torch.float64).tiny)
        *shares, own_share = (weights / mean_weight).to(next(iter(corrected.values())).dtype)
        for index, piece in enumerate(self._shards[self._channel.rank], start=1):
            total = piece.of(corrected[piece.name]).mul_(own_share)
            if (residual := earlier[piece.name]) is not None:
                # It counts once, whatever this worker's weight.
                total.addcmul_(piece.of(residual), 1 - own_share, value=self._compressor.feedback_share)
            decoded = scratch("decoded", total.numel(), total).view(total.shape)
            for parts, share in zip(messages.by_sender, shares, strict=True):
                self._compressor.unpack(parts[index], decoded, 1.0, add=False)
                total.addcmul_(decoded, share)
            self._compressor.pack(total, messages.by_sender[0][index], subtract=True)
        messages.mine[1:].copy_(messages.mine[0])
        second = self._link.second.from_owners(messages.theirs, messages.mine, self._lengths, LABEL)
        for name, residual in earlier.items():
            self._add_what_waited(corrected[name], residual)
        return second

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        for piece, payload in self._results[name]:
            self._compressor.unpack(payload, piece.of(total), multiplier / len(weights), add=False)
