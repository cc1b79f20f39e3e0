"""The base classes of the package's own compressors."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_distrain.compression.base import Compressor
from lightning_distrain.compression.batch import Batch, Segment, Sources
from lightning_distrain.compression.workspace import scratch
from lightning_distrain.parsing import parse_count

MIN_ELEMENTS = 1024


class BuiltIn(Compressor):
    """A compressor whose settings are its constructor's arguments, each kept in the attribute of that name."""

    name: ClassVar[str]

    def __init__(self, min_elements: int = MIN_ELEMENTS) -> None:
        self.min_elements = parse_count("compressor.min_elements", min_elements, minimum=0)

    def settings(self) -> dict[str, Any]:
        return {setting: getattr(self, setting) for setting in inspect.signature(type(self)).parameters}

    def but(self, **changes: Any) -> Self:
        return type(self)(**(self.settings() | changes))

    def at_update(self, update: int) -> Self:
        """Return the compressor to use for the optimizer's update with this number."""
        return self

    def check_length(self, payload: Tensor, expected: int, like: Tensor) -> None:
        if len(payload) != expected:
            raise ValueError(f"{payload.nbytes} bytes are no {self!r} payload for the shape {tuple(like.shape)}.")

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        listed = ", ".join(
            f"{setting}={value}"
            for setting, value in self.settings().items()
            if value is not None and not (setting.endswith("_elements") and value == parameters[setting].default)
        )
        return f"{self.name}({listed})" if listed else self.name


class Packed(BuiltIn):
    """A compressor whose payload is bytes in the caller's memory, with a length that depends only on the shape.

    Input that is not finite decodes to something that is not finite, so callers need not check the input's values.
    """

    fixed_size = True

    shardable: ClassVar[bool] = True
    """Whether ranges of a tensor's rows may be encoded separately, and their mean encoded again."""

    feedback_share: ClassVar[float] = 1.0
    """The share of the residual that is added to a step. The rest stays in the residual."""

    def for_tensor(self, like: Tensor) -> Self:
        """Return the compressor whose ``pack`` and ``unpack`` are to be used for this tensor and any piece of it."""
        return self

    @abstractmethod
    def payload_bytes(self, shape: torch.Size) -> int: ...

    @abstractmethod
    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        """Encode into ``payload``, which is 8-byte-aligned. With ``subtract``, leave the residual in ``tensor``."""

    @abstractmethod
    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        """Add ``alpha`` times the decoded tensor to ``total``, or overwrite ``total`` with it if not ``add``."""

    def batch(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device) -> Batch:
        """Return what encodes these segments into one message."""
        return _OneByOne(segments, dtype, device, self)

    def encode(self, tensor: Tensor) -> Tensor:
        codec = self.for_tensor(tensor)
        payload = tensor.new_empty(codec.payload_bytes(tensor.shape), dtype=torch.uint8)
        codec.pack(tensor, payload, subtract=False)
        return payload

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        decoded = like.new_empty(like.shape)
        self._unpack_checked(payload, decoded, 1.0, add=False)
        return decoded

    def add_decoded(self, payload: Tensor, total: Tensor, alpha: float) -> None:
        self._unpack_checked(payload, total, alpha, add=True)

    def _unpack_checked(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        codec = self.for_tensor(total)
        self.check_length(payload, codec.payload_bytes(total.shape), total)
        codec.unpack(payload, total, alpha, add)


class _OneByOne(Batch):
    """A batch that calls the codec's ``pack`` or ``unpack`` for each segment."""

    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device, codec: Packed) -> None:
        super().__init__(segments, dtype, device)
        self._codec = codec
        self._payloads = [slice(each.offset, each.offset + codec.payload_bytes(each.shape)) for each in segments]

    def encode(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], residuals: Mapping[str, Tensor]
    ) -> None:
        share = self._codec.feedback_share
        for segment, payload in zip(self.segments, self._payloads, strict=True):
            rest = segment.of(residuals[segment.name]) if segment.name in residuals else self._scratch(segment, message)
            _write_source(segment, sources, rest)
            if segment.name in earlier:
                rest.add_(segment.of(earlier[segment.name]), alpha=share)
            self._codec.pack(rest, message[payload], subtract=True)
            if segment.name in earlier and share != 1:
                rest.add_(segment.of(earlier[segment.name]), alpha=1 - share)

    def combine(self, messages: Tensor, shares: Tensor, sources: Sources, totals: Mapping[str, Tensor]) -> None:
        for segment, payloads, total in self._wanted(messages, totals):
            _write_source(segment, sources, total).mul_(shares[-1])
            decoded = self._scratch(segment, total)
            for payload, share in zip(payloads, shares[:-1], strict=True):
                self._codec.unpack(payload, decoded, 1.0, add=False)
                total.addcmul_(decoded, share)

    def decode(self, messages: Tensor, alphas: Sequence[float], totals: Mapping[str, Tensor]) -> None:
        senders = [sender for sender, alpha in enumerate(alphas) if alpha]
        for _, payloads, total in self._wanted(messages, totals):
            for sender in senders:
                self._codec.unpack(payloads[sender], total, alphas[sender], add=sender != senders[0])

    def _wanted(self, messages: Tensor, totals: Mapping[str, Tensor]) -> list[tuple[Segment, Tensor, Tensor]]:
        pairs = zip(self.segments, self._payloads, strict=True)
        return [
            (each, messages[:, payload], each.of(totals[each.name])) for each, payload in pairs if each.name in totals
        ]

    def _scratch(self, segment: Segment, like: Tensor) -> Tensor:
        return scratch("segment", segment.shape.numel(), like, self.dtype).view(segment.shape)


def _write_source(segment: Segment, sources: Sources, out: Tensor) -> Tensor:
    if segment.name not in sources:
        return out.zero_()
    tensor, factor = sources[segment.name]
    return torch.mul(segment.of(tensor), factor, out=out)


def at_update(compressor: Compressor, update: int) -> Compressor:
    return compressor.at_update(update) if isinstance(compressor, BuiltIn) else compressor
