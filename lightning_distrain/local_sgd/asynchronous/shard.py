"""One worker's shard of the parameter server."""

import copy
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_distrain.comm import wire
from lightning_distrain.compression import CompressionSchedule, Compressor
from lightning_distrain.compression.built_in import at_update
from lightning_distrain.compression.feedback import take_payload
from lightning_distrain.compression.schedule import stage_at
from lightning_distrain.local_sgd.asynchronous.delayed_step import DelayedStep
from lightning_distrain.local_sgd.outer.base import Change
from lightning_distrain.local_sgd.outer.rule import outer_from

Pushed = tuple[Tensor, tuple[list[int], str] | None, float, bool]
"""A piece's payload, its shape and dtype if it is compressed, its anchor's norm, and whether it is an embedding's."""


class PushHeader(NamedTuple):
    outer: dict[str, Any]
    """The outer optimizer's state."""
    updates: int
    """The optimizer's updates, which select the stage of the compression schedule."""
    pushes: int
    """This worker's earlier pushes."""
    steps: int
    """The steps that this push adds to ``job_step``."""
    starts_afresh: bool
    """Whether the user has replaced weights, to which the outer momentum does not belong."""


@dataclass
class _Piece:
    moved: Tensor
    """The sum of all outer steps. It starts at zero, so a server needs no copy of the weights."""
    outer: DelayedStep
    delivered: dict[int, Tensor] = field(default_factory=dict)
    """The part of ``moved`` that each worker has received. It pulls the rest, so compression loses nothing."""

    def undelivered(self, rank: int) -> Tensor:
        if rank not in self.delivered:
            self.delivered[rank] = torch.zeros_like(self.moved)
        return self.moved - self.delivered[rank]


class Shard:
    """Holds a piece of each tensor, on the CPU."""

    def __init__(self, workers: int, compressor: Compressor | None, schedule: CompressionSchedule) -> None:
        self._workers, self._schedule = workers, schedule
        self._pieces: dict[str, _Piece] = {}
        self._lock = threading.Lock()
        self.use(compressor)

    def use(self, compressor: Compressor | None) -> None:
        """Use a copy of ``compressor``, because another thread uses the worker's own."""
        self._stages = self._schedule.stages(copy.deepcopy(compressor))

    def push(self, rank: int, header: PushHeader, pushed: Mapping[str, Pushed]) -> dict[str, Tensor]:
        """Apply a worker's changes, and return the updates that it lacks, encoded as the changes were."""
        pulled, outer = {}, outer_from(header.outer)
        with self._lock:
            stage = stage_at(self._stages, header.updates)
            for name, (payload, layout, anchor_norm, is_embedding) in pushed.items():
                compressor, change = None, payload
                if layout is not None and stage is not None:
                    compressor = at_update(stage, header.pushes)
                    change = compressor.decode(payload, torch.empty(layout[0], dtype=wire.named_dtype(layout[1])))
                piece = self._piece(name, change)
                if header.starts_afresh:
                    piece.outer.load(None, None, 0)
                piece.outer.apply(outer, Change(change, anchor_norm, is_embedding), piece.moved)
                pulled[name] = piece.undelivered(rank)
                if compressor is None:
                    piece.delivered[rank].copy_(piece.moved)
                else:
                    pulled[name] = take_payload(compressor, pulled[name], subtract=False)
                    compressor.add_decoded(pulled[name], piece.delivered[rank], 1.0)
        return pulled

    def pull(self, rank: int) -> dict[str, Tensor]:
        """Return all updates that a worker lacks, uncompressed."""
        with self._lock:
            pulled = {name: piece.undelivered(rank) for name, piece in self._pieces.items()}
            for piece in self._pieces.values():
                piece.delivered[rank].copy_(piece.moved)
        return pulled

    def outer(self, name: str, like: Tensor) -> DelayedStep:
        """Return a piece's outer optimizer, to save or restore it. No worker may push meanwhile."""
        return self._piece(name, like).outer

    def outer_if_any(self, name: str) -> DelayedStep | None:
        return self._pieces[name].outer if name in self._pieces else None

    def forget(self, names: Iterable[str]) -> None:
        """Drop the named pieces, with their momenta and undelivered updates. No worker may push meanwhile."""
        for name in names:
            self._pieces.pop(name, None)

    def _piece(self, name: str, like: Tensor) -> _Piece:
        if name not in self._pieces:
            moved = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
            self._pieces[name] = _Piece(moved, DelayedStep(self._workers))
        return self._pieces[name]
