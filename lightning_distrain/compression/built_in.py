"""What the package's own compressors share."""

import inspect
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_distrain.compression.base import Compressor
from lightning_distrain.parsing import parse_count

MIN_ELEMENTS = 1024


class BuiltIn(Compressor):
    """Each argument of the constructor is a setting, kept in the attribute of that name."""

    name: ClassVar[str]

    def __init__(self, min_elements: int = MIN_ELEMENTS) -> None:
        self.min_elements = parse_count("compressor.min_elements", min_elements, minimum=0)

    def settings(self) -> dict[str, Any]:
        return {setting: getattr(self, setting) for setting in inspect.signature(type(self)).parameters}

    def but(self, **changes: Any) -> Self:
        return type(self)(**(self.settings() | changes))

    def at_update(self, update: int) -> Self:
        """The compressor to use for an optimizer's update of this number."""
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
    """Its payload is bytes, of a length that the shape decides, written and read in the caller's memory.

    Input that is not finite decodes to something that is not finite, so nothing else has to look at the values.
    """

    fixed_size = True

    shardable: ClassVar[bool] = True
    """Whether runs of a tensor's rows may be encoded apart, and their mean encoded again."""

    feedback_share: ClassVar[float] = 1.0
    """How much of the residual is added to a step. The rest waits."""

    def for_tensor(self, like: Tensor) -> Self:
        """The compressor whose ``pack`` and ``unpack`` serve this tensor, and any piece of it."""
        return self

    @abstractmethod
    def payload_bytes(self, shape: torch.Size) -> int: ...

    @abstractmethod
    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        """Fills ``payload``, which is aligned to 8 bytes. With ``subtract``, leaves the residual in ``tensor``."""

    @abstractmethod
    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        """Adds ``alpha`` times the decoded tensor to ``total``, or overwrites ``total`` with that."""

    def unpack_own(self, payload: Tensor, total: Tensor, alpha: float, add: bool, residual: Tensor) -> None:
        """``unpack``, and subtracts the decoded tensor from ``residual``. A sender decodes its own payload anyway."""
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
