"""A compressed reduce-scatter and all-gather, so that a worker's traffic does not grow with the number of workers."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, Inputs
from lightning_distrain.averaging.packed import PackedBucket, Term
from lightning_distrain.averaging.pieces import Layout, Piece, deal
from lightning_distrain.comm.transport import Transfer
from lightning_distrain.compression.workspace import scratch

_WEIGHT_BYTES = 8


class _Messages(NamedTuple):
    """The buffers of both rounds. The second round reuses those of the first, in the opposite direction."""

    theirs: Tensor
    """One message for each other owner, concatenated."""
    mine: Tensor
    """One row for each other worker, with its message for this worker's shard."""
    by_owner: list[tuple[Tensor, ...]]
    """Each message's weight, then its payloads. This worker's own is the first row of ``mine``."""
    by_sender: list[tuple[Tensor, ...]]


class ShardedBucket(PackedBucket):
    """Each worker owns a shard. It receives the others' payloads for it, and sends their mean back, compressed again.

    Its own gradient for that shard is never sent, so there its residual holds the error of the second compression. That
    is stored times the number of workers, so that the workers' mean residual is all that is unsent.
    Weights travel in the messages, as the second round may start before the headers are exchanged.
    """

    def _allocate(self) -> None:
        rank, size = self._transport.rank, self._transport.size
        self._shards = deal(self.templates, size)
        sizes = ([self._codecs[piece.name].payload_bytes(piece.shape) for piece in shard] for shard in self._shards)
        layouts = [Layout([_WEIGHT_BYTES, *payloads]) for payloads in sizes]
        self._lengths = [layout.nbytes for layout in layouts]
        theirs = self._new_bytes(sum(self._lengths) - self._lengths[rank])
        mine = self._new_bytes(size - 1, self._lengths[rank])
        messages = list(theirs.split(self._lengths[:rank] + self._lengths[rank + 1 :]))
        messages.insert(rank, mine[0])
        by_owner = [layout.parts(message) for layout, message in zip(layouts, messages, strict=True)]
        self._messages = _Messages(theirs, mine, by_owner, list(map(layouts[rank].parts, mine)))
        self._results: dict[str, list[tuple[Piece, Tensor]]] = {name: [] for name in self.templates}
        for shard, (_, *payloads) in zip(self._shards, by_owner, strict=True):
            for piece, payload in zip(shard, payloads, strict=True):
                self._results[piece.name].append((piece, payload))

    def _send(self, inputs: Inputs) -> None:
        messages, rank = self._messages, self._transport.rank
        earlier = {name: self._feedback.current(name) for name in self.templates}
        corrected = {name: self._corrected(name, inputs, self._compressor.feedback_share) for name in self.templates}
        if not inputs.weight:
            messages.theirs.zero_()
        for owner, (weight, *payloads) in enumerate(messages.by_owner if inputs.weight else ()):
            if owner != rank:
                weight.view(torch.float64).fill_(inputs.weight)
                for piece, payload in zip(self._shards[owner], payloads, strict=True):
                    self._codecs[piece.name].pack(piece.of(corrected[piece.name]), payload, subtract=True)
        first = self._transport.to_owners(messages.mine, messages.theirs, self._lengths, LABEL)
        self._transfer = self._link.relay(first, partial(self._reduce, messages, corrected, earlier, inputs.weight))

    def _reduce(
        self, messages: _Messages, corrected: dict[str, Tensor], earlier: dict[str, Tensor | None], weight: float
    ) -> Transfer:
        weights = messages.mine[:, :_WEIGHT_BYTES].view(torch.float64).flatten()
        weights = torch.cat([weights, weights.new_full((1,), weight)])
        mean_weight = weights.mean().clamp_min_(torch.finfo(torch.float64).tiny)
        *shares, own_share = (weights / mean_weight).to(next(iter(corrected.values())).dtype)
        for index, piece in enumerate(self._shards[self._transport.rank], start=1):
            total = piece.of(corrected[piece.name]).mul_(own_share)
            if (residual := earlier[piece.name]) is not None:
                # The old residual counts once, whatever this worker's weight.
                total.addcmul_(piece.of(residual), 1 - own_share, value=self._compressor.feedback_share)
            decoded = scratch("decoded", total.numel(), total).view(total.shape)
            for parts, share in zip(messages.by_sender, shares, strict=True):
                self._codecs[piece.name].unpack(parts[index], decoded, 1.0, add=False)
                total.addcmul_(decoded, share)
            self._codecs[piece.name].pack(total, messages.by_sender[0][index], subtract=True)
        messages.mine[1:].copy_(messages.mine[0])
        second = self._link.second.from_owners(messages.theirs, messages.mine, self._lengths, LABEL)
        for name, residual in earlier.items():
            self._add_what_waited(corrected[name], residual)
        return second

    def _terms(self, name: str, weights: list[float], multiplier: float) -> Iterator[Term]:
        for piece, payload in self._results[name]:
            yield Term(None, piece, payload, multiplier / len(weights), add=False)
