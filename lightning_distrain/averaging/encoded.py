"""Buckets that work with any compressor through ``encode`` and ``add_decoded``, and sum or gather its payloads."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, CompressedBucket, Inputs
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm import wire
from lightning_distrain.compression import Compressor, ErrorFeedback
from lightning_distrain.compression.built_in import at_update
from lightning_distrain.compression.feedback import take_payload
from lightning_distrain.errors import ConfigurationError

_ALIGNMENT = 8


class EncodedBucket(CompressedBucket):
    """Sends a probe with the payloads, as they can hide inf and NaN: 0 if the input was finite, and NaN if not."""

    def __init__(
        self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Compressor
    ) -> None:
        super().__init__(templates, link, feedback)
        self._compressor = compressor
        self._index = {name: index for index, name in enumerate(templates)}
        self._first_lengths: list[int] | None = None

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        total.fill_(self._sum_of_probes())
        for payload, weight in self._received(self._index[name], weights):
            self._compressor.add_decoded(payload, total, multiplier * weight / sum(weights))

    @abstractmethod
    def _sum_of_probes(self) -> Tensor: ...

    @abstractmethod
    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        """Return the received payloads for one tensor, each with its weight."""

    def _encode(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        """Encode this worker's tensors, and return the payloads and the probe."""
        self._compressor = at_update(self._compressor, inputs.update)
        payloads, sums = [], []
        for name in self.templates:
            corrected = self._corrected(name, inputs)
            sums.append(corrected.sum())
            payloads.append(take_payload(self._compressor, corrected, subtract=bool(inputs.weight)))
        return payloads, torch.stack(sums).mul_(0).sum(0, keepdim=True)

    def _check_fixed(self, lengths: list[int]) -> None:
        self._first_lengths = self._first_lengths or lengths
        for name, first, length in zip(self.templates, self._first_lengths, lengths, strict=True):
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
        self._transfer = self._transport.all_reduce(buffer, LABEL)

    def _sum_of_probes(self) -> Tensor:
        return self._probe[0]

    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        return [(self._sums[index], self._unit)]


class GatheredBucket(EncodedBucket):
    """All-gathers messages that hold a worker's probe and then its payloads, each padded to be viewed in place."""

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
            self._gather([lengths] * self._transport.size)
        else:
            # Even fixed sizes are compared once, as a backend can crash on messages of unequal length.
            own = torch.tensor(lengths, device=probe.device)
            self._length_table = own.new_empty((self._transport.size, len(own)))
            self._transfer = self._transport.all_gather(self._length_table, own, LABEL)

    def wait(self) -> None:
        super().wait()
        table, self._length_table = self._length_table, None
        if table is not None:
            lengths = self._transport.on_host(table, LABEL).tolist()
            if self._compressor.fixed_size:
                for row in lengths:
                    self._check_fixed(row[1:])
            self._gather(lengths)
            super().wait()

    def _sum_of_probes(self) -> Tensor:
        return self._rows[:, :4].view(torch.float32).sum()

    def _gather(self, lengths: list[list[int]]) -> None:
        self._lengths = lengths
        padded = [[math.ceil(length / _ALIGNMENT) * _ALIGNMENT for length in row] for row in lengths]
        self._ends = [list(itertools.accumulate(row)) for row in padded]
        longest = max(ends[-1] for ends in self._ends)
        if len(self._message) < longest:
            self._message = torch.nn.functional.pad(self._message, (0, longest - len(self._message)))
        self._rows = self._message.new_empty((self._transport.size, longest))
        self._transfer = self._transport.all_gather(self._rows, self._message, LABEL)

    def _received(self, index: int, weights: list[float]) -> list[tuple[Tensor, float]]:
        return [
            (row[ends[index] : ends[index] + lengths[index + 1]].view(self._dtypes[index]), weight)
            for row, ends, lengths, weight in zip(self._rows, self._ends, self._lengths, weights, strict=True)
            if weight
        ]
