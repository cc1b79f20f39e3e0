"""Buckets that encode their payloads straight into message buffers, which are reused from step to step."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, CompressedBucket, Inputs
from lightning_distrain.averaging.link import Link
from lightning_distrain.averaging.pieces import Layout, Piece, deal
from lightning_distrain.averaging.recipe import Recipe
from lightning_distrain.comm.transport import Transfer
from lightning_distrain.compression import ErrorFeedback
from lightning_distrain.compression.built_in import Packed

_PART_BYTES = 2 << 20
_MOST_PARTS = 4


class Term(NamedTuple):
    sender: int | None
    piece: Piece
    payload: Tensor
    alpha: float
    add: bool


class PackedBucket(CompressedBucket):
    def __init__(
        self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Packed
    ) -> None:
        super().__init__(templates, link, feedback)
        self._compressor = compressor
        self._codecs = {name: compressor.for_tensor(like) for name, like in templates.items()}
        self._is_allocated = False

    def recipe(self, name: str, weights: list[float], multiplier: float) -> Recipe:
        recipe = Recipe(self._codecs[name])
        for _, *term in self._terms(name, weights, multiplier):
            recipe.add(*term)  # type: ignore[arg-type]
        return recipe

    @abstractmethod
    def _terms(self, name: str, weights: list[float], multiplier: float) -> Iterator[Term]:
        """Yield the payloads whose sum is ``multiplier`` times the weighted mean."""

    def start(self, inputs: Inputs) -> None:
        # The transfer of a backward pass that raised still uses the old buffers.
        if not self._is_allocated or self._transfer is not None:
            self._allocate()
            self._is_allocated = True
        self._send(inputs)

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _send(self, inputs: Inputs) -> None: ...

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        for sender, piece, payload, alpha, add in self._terms(name, weights, multiplier):
            if sender == self._transport.rank and (residual := self.residuals[name]) is not None:
                self._codecs[name].unpack_own(payload, piece.of(total), alpha, add, piece.of(residual))
            else:
                self._codecs[name].unpack(payload, piece.of(total), alpha, add)

    def _add_what_waited(self, residual: Tensor, earlier: Tensor | None) -> None:
        if earlier is not None and self._compressor.feedback_share != 1:
            residual.add_(earlier, alpha=1 - self._compressor.feedback_share)

    def _new_bytes(self, *shape: int) -> Tensor:
        return next(iter(self.templates.values())).new_zeros(shape, dtype=torch.uint8)


class _Part(NamedTuple):
    pieces: list[tuple[Piece, Tensor]]
    """The pieces, each with the view of ``message`` that holds its payload."""
    message: Tensor
    rows: Tensor
    """Every worker's message."""


class _Transfers(list[Transfer]):
    def wait(self) -> None:
        for transfer in self:
            transfer.wait()


class DirectBucket(PackedBucket):
    """Sends each worker's payloads to every other. A large bucket is sent in parts, as they are encoded."""

    def _allocate(self) -> None:
        count = min(_MOST_PARTS, sum(like.nbytes for like in self.templates.values()) // _PART_BYTES)
        self._parts = []
        self._received: dict[str, list[tuple[Piece, list[Tensor]]]] = {name: [] for name in self.templates}
        for pieces in filter(None, deal(self.templates, max(1, count * self._compressor.shardable))):
            layout = Layout([self._codecs[piece.name].payload_bytes(piece.shape) for piece in pieces])
            message, rows = self._new_bytes(layout.nbytes), self._new_bytes(self._transport.size, layout.nbytes)
            self._parts.append(_Part(list(zip(pieces, layout.parts(message), strict=True)), message, rows))
            for piece, *payloads in zip(pieces, *map(layout.parts, rows), strict=True):
                self._received[piece.name].append((piece, payloads))

    def _send(self, inputs: Inputs) -> None:
        self.residuals, corrected = {}, {}
        self._transfer = transfers = _Transfers()
        for pieces, message, rows in self._parts:
            for piece, payload in pieces if inputs.weight else ():
                if piece.name not in corrected:
                    corrected[piece.name] = self._corrected(piece.name, inputs, self._compressor.feedback_share)
                self._codecs[piece.name].pack(piece.of(corrected[piece.name]), payload, subtract=False)
            transfers.append(self._transport.all_gather(rows, message, LABEL))
        for name, residual in corrected.items():
            self._add_what_waited(residual, self._feedback.current(name))

    def _terms(self, name: str, weights: list[float], multiplier: float) -> Iterator[Term]:
        senders = [rank for rank, weight in enumerate(weights) if weight]
        for (piece, payloads), rank in itertools.product(self._received[name], senders):
            yield Term(rank, piece, payloads[rank], multiplier * weights[rank] / sum(weights), rank != senders[0])
