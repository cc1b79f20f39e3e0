"""Buckets that are pushed to each shard's owner and pulled back averaged. ``ShardedBucket`` works this way too."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, CompressedBucket, DenseBucket, Inputs
from lightning_distrain.averaging.link import InFlight, Link
from lightning_distrain.averaging.pieces import deal
from lightning_distrain.comm import wire
from lightning_distrain.comm.transport import Transfer
from lightning_distrain.compression import Compressor, ErrorFeedback
from lightning_distrain.compression.built_in import at_update
from lightning_distrain.compression.feedback import take_payload


class DenseServerBucket(DenseBucket):
    """Splits the uncompressed buffer into one shard for each worker, which sums it and sends it to all."""

    def _new_buffer(self, length: int) -> Tensor:
        buffer = super()._new_buffer(length + -length % self._transport.size)
        buffer[length:].zero_()
        return buffer

    def _sum(self, buffer: Tensor, inputs: Inputs) -> InFlight:
        rank, size = self._transport.rank, self._transport.size
        shards = buffer.view(size, len(buffer) // size)
        pushed, lengths = torch.empty_like(shards), [shards[0].nbytes] * size

        def serve() -> Transfer:
            total = pushed[rank].copy_(shards[rank])
            for sender in range(size):
                if sender != rank:
                    total.add_(pushed[sender])
            return self._link.second.all_gather(shards, total, LABEL)

        push = self._transport.all_to_all(
            wire.as_bytes(pushed), lengths, wire.as_bytes(buffer), lengths, lengths[0], LABEL
        )
        return self._link.relay(push, serve)


class EncodedServerBucket(CompressedBucket):
    """Averages through the shards' owners with any compressor. Payloads may have any length, so lengths are sent first.

    Residuals are kept as in ``ShardedBucket``.
    """

    def __init__(
        self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Compressor
    ) -> None:
        super().__init__(templates, link, feedback)
        self._compressor = compressor
        self._shards = deal(templates, self._transport.size)
        self._device = next(iter(templates.values())).device
        self._serve: Callable[[], None] | None = None

    def start(self, inputs: Inputs) -> None:
        self._compressor = at_update(self._compressor, inputs.update)
        corrected = {name: self._corrected(name, inputs) for name in self.templates}
        # A payload can hide inf and NaN. The probe is 0 if the input was finite, and NaN if not.
        probe = float(torch.stack([tensor.sum() for tensor in corrected.values()]).mul_(0).sum())
        pushes = [
            (
                inputs.weight,
                probe,
                self._encode(owner, corrected) if inputs.weight and owner != self._transport.rank else [],
            )
            for owner in range(self._transport.size)
        ]
        self._serve = partial(self._average, self._start_swap(pushes), corrected, inputs.weight)

    def wait(self) -> None:
        super().wait()
        serve, self._serve = self._serve, None
        if serve is not None:
            serve()

    def _average(self, arrival: Callable[[], list[Any]], corrected: dict[str, Tensor], own_weight: float) -> None:
        pushes, rank = arrival(), self._transport.rank
        mean_weight = sum(weight for weight, _, _ in pushes) / len(pushes) or 1.0
        self._probe = sum(probe for _, probe, _ in pushes)
        for index, piece in enumerate(self._shards[rank]):
            total = piece.of(corrected[piece.name]).mul_(own_weight / mean_weight)
            if (residual := self._feedback.current(piece.name)) is not None:
                total.add_(piece.of(residual), alpha=1 - own_weight / mean_weight)
            for weight, _, payloads in pushes:
                if payloads:
                    self._compressor.add_decoded(payloads[index].to(self._device), total, weight / mean_weight)
        pull = self._start_swap([self._encode(rank, corrected)] * len(pushes))
        super().wait()
        self._pulled = pull()

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        total.fill_(self._probe)
        for shard, payloads in zip(self._shards, self._pulled, strict=True):
            for piece, payload in zip(shard, payloads, strict=True):
                if piece.name == name:
                    self._compressor.add_decoded(payload.to(self._device), piece.of(total), multiplier / len(weights))

    def _encode(self, owner: int, corrected: dict[str, Tensor]) -> list[Tensor]:
        return [take_payload(self._compressor, piece.of(corrected[piece.name])) for piece in self._shards[owner]]

    def _start_swap(self, values: list[Any]) -> Callable[[], list[Any]]:
        """Start to send each worker its value. Return a function that completes the swap once ``_transfer`` is done."""
        transport, messages = self._transport, list(map(wire.dumps, values))
        sent = list(map(len, messages))
        table = torch.empty((transport.size, transport.size), dtype=torch.long, device=self._device)
        self._transfer = transport.all_gather(table, table.new_tensor(sent), LABEL)

        def fetch() -> list[Any]:
            lengths = transport.on_host(table, LABEL)
            received, out = lengths[:, transport.rank].tolist(), wire.byte_tensor(b"".join(messages)).to(self._device)
            into = out.new_empty(sum(received))
            transport.all_to_all(into, received, out, sent, int(lengths.max()), LABEL).wait()
            theirs = [part.numpy().tobytes() for part in transport.on_host(into, LABEL).split(received)]
            theirs[transport.rank] = messages[transport.rank]
            return list(map(wire.loads, theirs))

        return fetch
