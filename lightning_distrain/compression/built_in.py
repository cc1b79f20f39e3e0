"""The base classes of the package's own compressors."""

import inspect
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_distrain.compression.base import Compressor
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

    def unpack_own(self, payload: Tensor, total: Tensor, alpha: float, add: bool, residual: Tensor) -> None:
        """Do what ``unpack`` does, and also subtract the decoded tensor from the sender's ``residual``."""
        self.unpack(payload, total, alpha, add)
        self.unpack(payload, residual, -1.0, add=True)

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


def at_update(compressor: Compressor, update: int) -> Compressor:
    return compressor.at_update(update) if isinstance(compressor, BuiltIn) else compressor
