"""The ways in which a bucket travels: as it is, as payloads that are summed, or as payloads that are gathered."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain.comm import wire
from lightning_distrain.comm.channel import Channel, Transfer
from lightning_distrain.compression import Compressor, ErrorFeedback, working_dtype
from lightning_distrain.errors import ConfigurationError

LABEL = "the gradient exchange"
_ALIGNMENT = 8


class Offer(NamedTuple):
    """This worker's value for one name is ``tensor * factor``, in true units."""

    tensor: Tensor
    factor: float


@dataclass
class Inputs:
    """What this worker brings to one exchange. Buckets read it and leave the tensors as they are."""

    weight: float
    unit: float = 1.0
    """The previous exchange's total weight. This one's is not known when the first bucket leaves."""
    offers: dict[str, Offer] = field(default_factory=dict)


class Bucket(ABC):
    def __init__(self, likes: Mapping[str, Tensor], channel: Channel, feedback: ErrorFeedback) -> None:
        self.likes = dict(likes)
        self.residuals: dict[str, Tensor | None] = {}
        """What this worker would have left over, if the exchange is used."""
        self._channel, self._feedback = channel, feedback
        self._transfer: Transfer | None = None

    @abstractmethod
    def start(self, inputs: Inputs) -> None: ...

    def wait(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            transfer.wait()

    def is_finite(self) -> bool:
        """False if a worker's input was not finite and the payloads would hide that."""
        return True

    @abstractmethod
    def read(self, name: str, spare: Callable[[str], Tensor], weights: list[float], multiplier: float) -> Tensor:
        """``multiplier`` times the weighted mean, once. ``spare(name)`` is memory for it, in the right layout."""


class DenseBucket(Bucket):
    """Each exchange has a new buffer, whose parts are handed out as the results. That saves copying them back."""

    def start(self, inputs: Inputs) -> None:
        self._unit, self.residuals = inputs.unit, {}
        sizes = [like.numel() for like in self.likes.values()]
        buffer = next(iter(self.likes.values())).new_empty(sum(sizes))
        parts = zip(self.likes.items(), buffer.split(sizes), strict=True)
        self._slots = {name: part.view(like.shape) for (name, like), part in parts}
        share = inputs.weight / inputs.unit
        for name, slot in self._slots.items():
            offer = inputs.offers.get(name)
            if offer is None:
                slot.zero_()
            else:
                torch.mul(offer.tensor, offer.factor * share, out=slot)
            # From a checkpoint of a compressed run.
            if share and (residual := self._feedback.current(name)) is not None:
                slot.add_(residual, alpha=share)
                self.residuals[name] = None
        self._transfer = self._channel.all_reduce(buffer, LABEL)

    def read(self, name: str, spare: Callable[[str], Tensor], weights: list[float], multiplier: float) -> Tensor:
        slot, factor = self._slots.pop(name), multiplier * self._unit / sum(weights)
        if not self.likes[name].is_contiguous():
            return torch.mul(slot, factor, out=spare(name))
        return slot if factor == 1 else slot.mul_(factor)


class EncodedBucket(Bucket):
    """Each worker encodes its own mean. Weights are applied to the payloads, so residuals stay in true units."""

    def __init__(
        self, likes: Mapping[str, Tensor], channel: Channel, feedback: ErrorFeedback, compressor: Compressor
    ) -> None:
        super().__init__(likes, channel, feedback)
        self._compressor = compressor
        self._index = {name: index for index, name in enumerate(likes)}
        self._first_lengths: list[int] | None = None

    def read(self, name: str, spare: Callable[[str], Tensor], weights: list[float], multiplier: float) -> Tensor:
        out = spare(name)
        direct = out.is_contiguous() and out.dtype == working_dtype(out.dtype)
        total = out.zero_() if direct else out.new_zeros(out.shape, dtype=working_dtype(out.dtype))
        for payload, weight in self._received(self._index[name], weights):
            self._compressor.add_decoded(payload, total, multiplier * weight / sum(weights))
        return out if direct else out.copy_(total)

    @abstractmethod
    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        """The payloads for one tensor, each with its weight."""

    def _encode(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        """The payloads, and a probe that is 0 if the input was finite and NaN if not."""
        self.residuals, payloads, sums = {}, [], []
        for name, like in self.likes.items():
            tensor, factor = inputs.offers.get(name, (None, 0.0))
            corrected = self._feedback.corrected(name, like, tensor, factor)
            sums.append(corrected.sum())
            payload = self._compressor.encode(corrected)
            if not isinstance(payload, Tensor) or payload.dim() != 1:
                raise ConfigurationError(f"{self._compressor!r}.encode must return a 1-D tensor.")
            if payload.untyped_storage().data_ptr() == corrected.data_ptr():
                payload = payload.clone()  # `tensor.to(dtype)` is the input itself if it has that dtype.
            payloads.append(payload)
            if inputs.weight:
                self._compressor.add_decoded(payload, corrected, -1.0)
                self.residuals[name] = corrected
        return payloads, torch.stack(sums).mul_(0).sum(0, keepdim=True)

    def _check_fixed(self, lengths: list[int]) -> None:
        self._first_lengths = self._first_lengths or lengths
        for name, first, length in zip(self.likes, self._first_lengths, lengths, strict=True):
            if first != length:
                raise ConfigurationError(
                    f"{self._compressor!r} is declared summable or fixed_size, "
                    f"but its payloads for {name} have had the sizes {first} and {length}."
                )


class SummedBucket(EncodedBucket):
    def start(self, inputs: Inputs) -> None:
        payloads, probe = self._encode(inputs)
        if not all(payload.is_floating_point() for payload in payloads):
            raise ConfigurationError(
                f"{self._compressor!r} is declared summable, but its payload is not floating point."
            )
        lengths = [len(payload) for payload in payloads]
        self._check_fixed(lengths)
        self._unit = inputs.unit
        buffer = torch.cat([*payloads, probe.to(payloads[0].dtype)]).mul_(inputs.weight / inputs.unit)
        *self._sums, self._probe = buffer.split([*lengths, 1])
        self._transfer = self._channel.all_reduce(buffer, LABEL)

    def is_finite(self) -> bool:
        return bool(self._probe == 0)

    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        return [(self._sums[index], self._unit)]


class GatheredBucket(EncodedBucket):
    """A worker's message is its probe and then its payloads, each padded so that it can be viewed in place."""

    def start(self, inputs: Inputs) -> None:
        payloads, probe = self._encode(inputs)
        self._dtypes = [payload.dtype for payload in payloads]
        parts = [wire.as_bytes(part) for part in (probe.float(), *payloads)]
        padding = parts[0].new_zeros(_ALIGNMENT)
        self._message = torch.cat([piece for part in parts for piece in (part, padding[: -len(part) % _ALIGNMENT])])
        lengths = [len(part) for part in parts]
        self._length_table: Tensor | None = None
        if self._first_lengths is not None:
            self._check_fixed(lengths[1:])
            self._gather([lengths] * self._channel.size)
        else:
            # Also the first time for a fixed size: a backend can crash on messages of unequal length.
            own = torch.tensor(lengths, device=probe.device)
            self._length_table = own.new_empty((self._channel.size, len(own)))
            self._transfer = self._channel.all_gather(self._length_table, own, LABEL)

    def wait(self) -> None:
        super().wait()
        table, self._length_table = self._length_table, None
        if table is not None:
            lengths = table.tolist()
            if self._compressor.fixed_size:
                for row in lengths:
                    self._check_fixed(row[1:])
            self._gather(lengths)
            super().wait()

    def is_finite(self) -> bool:
        return bool((self._rows[:, :4].view(torch.float32) == 0).all())

    def _gather(self, lengths: list[list[int]]) -> None:
        self._lengths = lengths
        padded = [[math.ceil(length / _ALIGNMENT) * _ALIGNMENT for length in row] for row in lengths]
        self._ends = [list(itertools.accumulate(row)) for row in padded]
        longest = max(ends[-1] for ends in self._ends)
        if len(self._message) < longest:
            self._message = torch.nn.functional.pad(self._message, (0, longest - len(self._message)))
        self._rows = self._message.new_empty((self._channel.size, longest))
        self._transfer = self._channel.all_gather(self._rows, self._message, LABEL)

    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        return [
            (row[ends[index] : ends[index] + lengths[index + 1]].view(self._dtypes[index]), weight)
            for row, ends, lengths, weight in zip(self._rows, self._ends, self._lengths, weights, strict=True)
            if weight
        ]
