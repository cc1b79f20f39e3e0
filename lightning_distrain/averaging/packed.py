"""Buckets that encode all their tensors at once, straight into message buffers that are reused from step to step."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, Bucket, Inputs, Spare, is_workable
from lightning_distrain.averaging.link import Link
from lightning_distrain.averaging.message import MessageLayout
from lightning_distrain.averaging.pieces import Piece
from lightning_distrain.averaging.recipe import Recipe
from lightning_distrain.compression import ErrorFeedback, working_dtype
from lightning_distrain.compression.batch import Batch, Segment, Sources
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.workspace import scratch


class PackedBucket(Bucket):
    """Works as a ``CompressedBucket`` does, but gives all its tensors to the codec in one call."""

    _results: Tensor
    """The messages that the means are decoded from, one in each row."""

    def __init__(
        self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Packed
    ) -> None:
        super().__init__(templates, link, feedback)
        self._layout = MessageLayout(self.templates, compressor)
        self._segments = self._lay_out()
        self._batches: list[Batch] = self._layout.batches(self._segments)
        self._allocate()

    def start(self, inputs: Inputs) -> None:
        if self._transfer is not None:  # The transfer of a backward pass that raised still uses the old buffers.
            self._allocate()
        feedback = self._feedback
        earlier = {name: residual for name in self.templates if (residual := feedback.current(name)) is not None}
        self._send(inputs, earlier)

    def read(self, names: list[str], spare: Spare, weights: list[float], multiplier: float) -> dict[str, Tensor]:
        means = {name: spare(name) for name in names}
        awkward = {name: mean for name, mean in means.items() if not is_workable(mean)}
        totals = _scratch_like(awkward)
        for batch in self._batches:
            batch.decode(self._results, self._alphas(weights, multiplier), means | totals)
        if awkward:
            torch._foreach_copy_(list(awkward.values()), list(totals.values()))
        return means

    def recipe(self, name: str, weights: list[float], multiplier: float) -> Recipe:
        recipe, alphas = Recipe(self._layout.codec(name)), self._alphas(weights, multiplier)
        senders = [sender for sender, alpha in enumerate(alphas) if alpha]
        for segment in self._segments:
            for sender in senders if segment.name == name else ():
                payload = self._layout.payload(self._results[sender], segment)
                recipe.add(segment, payload, alphas[sender], add=sender != senders[0])
        return recipe

    @abstractmethod
    def _lay_out(self) -> list[Segment]:
        """Place all tensors in a row of the results."""

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _send(self, inputs: Inputs, earlier: dict[str, Tensor]) -> None: ...

    @abstractmethod
    def _alphas(self, weights: list[float], multiplier: float) -> list[float]:
        """Return the factors with which the results add up to ``multiplier`` times the weighted mean."""

    def _operands(self, inputs: Inputs) -> tuple[Sources, dict[str, Tensor]]:
        """Return the offers in a form that a codec can read, and the memory for the new residuals."""
        residuals = {name: self._feedback.spare(name, like) for name, like in self.templates.items()}
        self.residuals = dict(residuals)
        sources: dict[str, tuple[Tensor, float]] = {
            name: inputs.offers[name] for name in residuals if name in inputs.offers
        }
        if awkward := [name for name, (tensor, _) in sources.items() if not is_workable(tensor)]:
            torch._foreach_copy_([residuals[name] for name in awkward], [sources[name][0] for name in awkward])
            sources |= {name: (residuals[name], sources[name][1]) for name in awkward}
        return sources, residuals

    def _new_bytes(self, *shape: int) -> Tensor:
        return next(iter(self.templates.values())).new_zeros(shape, dtype=torch.uint8)


class DirectBucket(PackedBucket):
    """Sends each worker's payloads to every other."""

    def _lay_out(self) -> list[Segment]:
        return self._layout.place(Piece(name, None, like.shape) for name, like in self.templates.items())

    def _allocate(self) -> None:
        self._message = self._new_bytes(self._layout.nbytes)
        self._results = self._new_bytes(self._transport.size, self._layout.nbytes)

    def _send(self, inputs: Inputs, earlier: dict[str, Tensor]) -> None:
        if inputs.weight:
            sources, residuals = self._operands(inputs)
            for batch in self._batches:
                batch.encode(self._message, sources, earlier, residuals)
        else:
            self.residuals = {}
            self._message.zero_()
        self._transfer = self._transport.all_gather(self._results, self._message, LABEL)

    def _alphas(self, weights: list[float], multiplier: float) -> list[float]:
        return [multiplier * weight / sum(weights) for weight in weights]


def _scratch_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not tensors:
        return {}
    likes = list(tensors.values())
    memory = scratch("mean", sum(map(Tensor.numel, likes)), likes[0], working_dtype(likes[0].dtype))
    return dict(zip(tensors, torch._utils._unflatten_dense_tensors(memory, likes), strict=True))
