"""The base classes of buckets, and the buckets for uncompressed tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain.averaging.link import InFlight, Link
from lightning_distrain.averaging.recipe import Recipe
from lightning_distrain.compression import ErrorFeedback, working_dtype
from lightning_distrain.compression.workspace import Recycler, scratch

LABEL = "the gradient exchange"
_LARGE_TENSOR = 1 << 16

Spare = Callable[[str], Tensor]
"""A function that returns memory for the mean of a named tensor, in that tensor's layout."""


class Offer(NamedTuple):
    """This worker's value for one name, which is ``tensor * factor``. The factor removes any scaling."""

    tensor: Tensor
    factor: float


@dataclass
class Inputs:
    """This worker's input to one exchange. Buckets read it and leave the tensors unchanged."""

    weight: float
    unit: float = 1.0
    """The previous exchange's total weight, used because this one's is not known when the first bucket starts."""
    update: int = 0
    """A counter that grows by one with each exchange whose result is applied."""
    offers: dict[str, Offer] = field(default_factory=dict)


class Bucket(ABC):
    def __init__(self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback) -> None:
        self.templates = dict(templates)
        self.residuals: dict[str, Tensor | None] = {}
        """The residuals that this worker keeps if the exchange's result is used."""
        self._link, self._transport, self._feedback = link, link.first, feedback
        self._transfer: InFlight | None = None

    @abstractmethod
    def start(self, inputs: Inputs) -> None: ...

    def wait(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            transfer.wait()

    def spread(self, weights: list[float]) -> None:  # noqa: B027
        """Run the transfers that need all workers' weights. Call it after ``wait``."""

    def recipe(self, name: str, weights: list[float], multiplier: float) -> Recipe | None:
        """Return how ``read`` decodes this mean, if another worker can repeat that from few bytes."""
        return None

    def abandon(self) -> None:
        if self._transfer is not None:
            self._link.abandoned.append(self._transfer)

    def release_residuals(self) -> None:
        """Recycle the memory of the residuals that will not be used. Call it after ``wait``."""
        while self.residuals:
            self._feedback.recycle(*self.residuals.popitem())

    @abstractmethod
    def read(self, names: list[str], spare: Spare, weights: list[float], multiplier: float) -> dict[str, Tensor]:
        """Return ``multiplier`` times the weighted means of these tensors. Call it once for each exchange."""


class DenseBucket(Bucket):
    """All-reduces uncompressed tensors in one buffer. The results are views of it, which saves a copy, so it is reused
    only when they have all been released."""

    def __init__(self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback) -> None:
        super().__init__(templates, link, feedback)
        self._memory = Recycler(most_blocks=1)
        self._slots: dict[str, Tensor] = {}
        self._buffer: Tensor | None = None

    def start(self, inputs: Inputs) -> None:
        self._unit, self.residuals, self._slots, self._buffer = inputs.unit, {}, {}, None
        templates, share = list(self.templates.values()), inputs.weight / inputs.unit
        offers = [inputs.offers.get(name) for name in self.templates]
        buffer = self._new_buffer(length := sum(map(Tensor.numel, templates)))
        slots = torch._utils._unflatten_dense_tensors(buffer, templates)
        self._slots = dict(zip(self.templates, slots, strict=True))
        self._buffer = buffer
        # With small tensors, or on a GPU, a call for each costs more than a second pass over memory.
        in_one_call = not buffer.is_cpu or length < _LARGE_TENSOR * len(templates)
        given = [offer for offer in offers if offer is not None and offer.tensor.dtype == buffer.dtype]
        if in_one_call and len(given) == len(offers) and len({offer.factor for offer in given}) == 1:
            torch._foreach_copy_(slots, [offer.tensor for offer in given])
            buffer[:length].mul_(given[0].factor * share)
        else:
            for slot, offer in zip(slots, offers, strict=True):
                if offer is None:
                    slot.zero_()
                else:
                    torch.mul(offer.tensor, offer.factor * share, out=slot)
        for name, slot in self._slots.items() if share else ():
            # Earlier compressed steps may have left a residual.
            if (residual := self._feedback.current(name)) is not None:
                slot.add_(residual, alpha=share)
                self.residuals[name] = None
        self._transfer = self._sum(buffer, inputs)

    def read(self, names: list[str], spare: Spare, weights: list[float], multiplier: float) -> dict[str, Tensor]:
        slots, buffer, self._slots, self._buffer = self._slots, self._buffer, {}, None
        assert buffer is not None
        if (factor := multiplier * self._unit / sum(weights)) != 1:
            buffer.mul_(factor)
        templates = self.templates
        return {
            name: slots[name] if templates[name].is_contiguous() else spare(name).copy_(slots[name]) for name in names
        }

    def _new_buffer(self, length: int) -> Tensor:
        like = next(iter(self.templates.values()))
        return self._memory.take(length, like.dtype, like.device)

    def _sum(self, buffer: Tensor, inputs: Inputs) -> InFlight:
        return self._transport.all_reduce(buffer, LABEL)


class UnsentBucket(Bucket):
    """The bucket of a worker that is alone. It sends nothing, as the worker's own value is the mean."""

    def start(self, inputs: Inputs) -> None:
        self._offers, self.residuals = inputs.offers, {}

    def read(self, names: list[str], spare: Spare, weights: list[float], multiplier: float) -> dict[str, Tensor]:
        means = {name: spare(name) for name in names}
        rescaled: dict[float, list[Tensor]] = {}
        for name, mean in means.items():
            tensor, factor = self._offers.pop(name)
            if mean.data_ptr() != tensor.data_ptr():
                torch.mul(tensor, factor * multiplier, out=mean)
            elif factor * multiplier != 1:
                rescaled.setdefault(factor * multiplier, []).append(mean)
        for factor, tensors in rescaled.items():
            torch._foreach_mul_(tensors, factor)
        for name, mean in means.items():
            if (residual := self._feedback.current(name)) is not None:
                mean.add_(residual, alpha=multiplier)
                self.residuals[name] = None
        return means


class CompressedBucket(Bucket):
    """A bucket in which each worker encodes its own mean. Weights apply to the payloads, so residuals stay unscaled."""

    def read(self, names: list[str], spare: Spare, weights: list[float], multiplier: float) -> dict[str, Tensor]:
        means = {name: spare(name) for name in names}
        for name, mean in means.items():
            if is_workable(mean):
                self._decode(name, mean, weights, multiplier)
            else:
                total = scratch("mean", mean.numel(), mean, working_dtype(mean.dtype)).view(mean.shape)
                self._decode(name, total, weights, multiplier)
                mean.copy_(total)
        return means

    @abstractmethod
    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        """Overwrite ``total``, which is contiguous, with ``multiplier`` times the weighted mean."""

    def _corrected(self, name: str, inputs: Inputs) -> Tensor:
        """Return the offer plus the old residual, and keep it as the new one. The caller subtracts what it sends."""
        tensor, factor = inputs.offers.get(name, (None, 0.0))
        corrected = self.residuals[name] = self._feedback.corrected(name, self.templates[name], tensor, factor)
        return corrected


def is_workable(tensor: Tensor) -> bool:
    """Return whether a codec can read or write ``tensor`` as it is."""
    return tensor.dtype.itemsize >= 4 and tensor.is_contiguous()
