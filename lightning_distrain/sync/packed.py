"""Buckets whose payloads are written straight into messages that last from step to step."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.compression import ErrorFeedback
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.sync.buckets import LABEL, CompressedBucket, Inputs
from lightning_distrain.sync.link import Link

_ALIGNMENT = 8


class Layout:
    """Where the parts of a message lie."""

    def __init__(self, lengths: list[int]) -> None:
        self._spans = [span for length in lengths for span in (length, -length % _ALIGNMENT)]
        self.nbytes = sum(self._spans)

    def parts(self, message: Tensor) -> tuple[Tensor, ...]:
        return message.split(self._spans)[::2] if self._spans else ()


class PackedBucket(CompressedBucket):
    def __init__(self, likes: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Packed) -> None:
        super().__init__(likes, link, feedback)
        self._compressor = compressor
        self._is_allocated = False

    def start(self, inputs: Inputs) -> None:
        # A pass that raised has left its transfer behind, and that still owns the old messages.
        if not self._is_allocated or self._transfer is not None:
            self._allocate()
            self._is_allocated = True
        self._send(inputs)

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _send(self, inputs: Inputs) -> None: ...

    def _add_what_waited(self, residual: Tensor, earlier: Tensor | None) -> None:
        if earlier is not None and self._compressor.feedback_share != 1:
            residual.add_(earlier, alpha=1 - self._compressor.feedback_share)

    def _new_bytes(self, *shape: int) -> Tensor:
        return next(iter(self.likes.values())).new_zeros(shape, dtype=torch.uint8)


class DirectBucket(PackedBucket):
    """Every worker sends its whole message to every other."""

    def _allocate(self) -> None:
        layout = Layout([self._compressor.payload_bytes(like.shape) for like in self.likes.values()])
        self._message, self._rows = self._new_bytes(layout.nbytes), self._new_bytes(self._channel.size, layout.nbytes)
        self._own = layout.parts(self._message)
        self._received = dict(zip(self.likes, zip(*map(layout.parts, self._rows), strict=True), strict=True))

    def _send(self, inputs: Inputs) -> None:
        self.residuals, corrected = {}, {}
        for name, payload in zip(self.likes, self._own, strict=True) if inputs.weight else ():
            corrected[name] = self._corrected(name, inputs, self._compressor.feedback_share)
            self._compressor.pack(corrected[name], payload, subtract=False)
        self._transfer = self._channel.all_gather(self._rows, self._message, LABEL)
        for name, residual in corrected.items():
            self._add_what_waited(residual, self._feedback.current(name))

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        for index, rank in enumerate(rank for rank, weight in enumerate(weights) if weight):
            arguments = self._received[name][rank], total, multiplier * weights[rank] / sum(weights), index > 0
            if rank == self._channel.rank and (residual := self.residuals[name]) is not None:
                self._compressor.unpack_own(*arguments, residual)
            else:
                self._compressor.unpack(*arguments)
