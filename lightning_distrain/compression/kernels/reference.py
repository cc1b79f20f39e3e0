"""The quantiser in torch operations. Most work on all segments at once, and a few on all that have the same shape."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_distrain.compression.batch import Segment, Sources, to_device
from lightning_distrain.compression.kernels.format import (
    FEEDBACK_SHARE,
    LARGEST_SCALE,
    SMALLEST_SCALE,
    STEPS,
    QuantizeBatch,
)


class TorchBatch(QuantizeBatch):
    """Gathers the segments in one vector, in which each has a slot with an entry for each of its codes."""

    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device, bits: int) -> None:
        super().__init__(segments, dtype, device, bits)
        self._top = 2**bits - 1
        self._shifts = to_device(range(0, 8, bits), torch.uint8, device)
        self._slots = [matrix.code_bytes * 8 // bits for matrix in self.matrices]
        self._sides = [matrix.rows + matrix.columns for matrix in self.matrices]
        shapes = (matrix[:2] for matrix in self.matrices)
        self._groups = [(len(list(alike)), *shape) for shape, alike in itertools.groupby(shapes)]

    def encode(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], residuals: Mapping[str, Tensor]
    ) -> None:
        values = self._gather_scaled(sources)
        if earlier:
            values.add_(waiting := self._gather(earlier), alpha=FEEDBACK_SHARE)
        scales = self._fit_scales(values.abs())
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        steps = self._steps(scales.to(self.dtype))
        codes = values.div(steps).add_((self._top + 1) / 2).nan_to_num_(0).clamp_(0, self._top).floor_()
        packed = (codes.to(torch.uint8).view(-1, len(self._shifts)) << self._shifts).sum(1, dtype=torch.uint8)
        parts = [
            *packed.split([matrix.code_bytes for matrix in self.matrices]),
            *(part.view(torch.uint8) for part in scales.split(self._sides)),
        ]
        torch._foreach_copy_([*self._codes_in(message), *self._scales_in(message)], parts)
        if residuals:
            values.addcmul_(codes.sub_(self._top / 2), steps, value=-1)
            self._scatter(values.add_(waiting, alpha=1 - FEEDBACK_SHARE) if earlier else values, residuals)

    def combine(self, messages: Tensor, shares: Tensor, sources: Sources, totals: Mapping[str, Tensor]) -> None:
        packed = torch.cat(self._codes_in(messages), 1)
        scales = torch.cat(self._scales_in(messages), 1).view(torch.bfloat16).to(self.dtype)
        codes = (packed[..., None] >> self._shifts).bitwise_and_(self._top).flatten(1).to(self.dtype)
        terms = codes.sub_(self._top / 2).mul_(self._steps(scales)).mul_(shares[:-1, None])
        total = self._gather_scaled(sources)
        if sources:
            total.mul_(shares[-1])
        for term in terms:
            total.add_(term)
        self._scatter(total, totals)

    def _fit_scales(self, magnitudes: Tensor) -> Tensor:
        scales = magnitudes.new_zeros(sum(self._sides))
        for (rows, _), matrices in zip(self._by_side(scales), self._by_shape(magnitudes), strict=True):
            torch.sum(matrices, 2, out=rows)
        weights = scales.add(SMALLEST_SCALE).reciprocal_()
        counted = (scales * weights).add_(SMALLEST_SCALE).div_(STEPS[self.bits])
        groups = zip(*map(self._by_side, (scales, weights, counted)), self._by_shape(magnitudes), strict=True)
        for (_, columns), (row_weights, _), (row_counts, _), matrices in groups:
            sums = torch.bmm(row_weights[:, None], matrices, out=columns.new_empty(columns[:, None].shape))
            torch.div(sums[:, 0], row_counts.sum(1, keepdim=True), out=columns)
        return scales.clamp_max_(LARGEST_SCALE).to(torch.bfloat16)

    def _steps(self, scales: Tensor) -> Tensor:
        """Return each entry's distance between levels."""
        steps = scales.new_zeros((*scales.shape[:-1], sum(self._slots)))
        for (rows, columns), matrices in zip(self._by_side(scales), self._by_shape(steps), strict=True):
            torch.mul(rows[..., None], columns[..., None, :], out=matrices)
        return steps

    def _by_shape(self, vector: Tensor) -> Iterator[Tensor]:
        """Yield views of the slots as stacks of matrices."""
        for (_, rows, columns), stack in zip(self._groups, self._stacks(vector, self._slots), strict=True):
            yield stack[..., : rows * columns].unflatten(-1, (rows, columns))

    def _by_side(self, scales: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of each stack's row scales and column scales."""
        for (_, rows, _), stack in zip(self._groups, self._stacks(scales, self._sides), strict=True):
            yield stack[..., :rows], stack[..., rows:]

    def _stacks(self, vector: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        first = start = 0
        for count, _, _ in self._groups:
            yield vector[..., start : start + count * lengths[first]].unflatten(-1, (count, -1))
            start, first = start + count * lengths[first], first + count

    def _codes_in(self, message: Tensor) -> list[Tensor]:
        pairs = zip(self.segments, self.matrices, strict=True)
        return [message[..., segment.offset : segment.offset + matrix.code_bytes] for segment, matrix in pairs]

    def _scales_in(self, message: Tensor) -> list[Tensor]:
        return [
            message[..., segment.offset + matrix.code_bytes : segment.offset + matrix.payload_bytes]
            for segment, matrix in zip(self.segments, self.matrices, strict=True)
        ]

    def _pairs(self, vector: Tensor, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the slots whose names are in ``tensors``, and those tensors' segments."""
        slots, parts = [], []
        for (name, start, *_), matrix, slot in zip(
            self.segments, self.matrices, vector.split(self._slots), strict=True
        ):
            if name in tensors:
                slots.append(slot[: matrix.entries])
                parts.append(tensors[name].view(-1)[start : start + matrix.entries])
        return slots, parts

    def _gather(self, tensors: Mapping[str, Tensor], factors: Sequence[float] = ()) -> Tensor:
        vector = torch.zeros(sum(self._slots), dtype=self.dtype, device=self.device)
        slots, parts = self._pairs(vector, tensors)
        if slots:
            torch._foreach_copy_(slots, parts)
        if any(factor != 1 for factor in factors):
            torch._foreach_mul_(slots, list(factors))
        return vector

    def _gather_scaled(self, sources: Sources) -> Tensor:
        factors = [sources[segment.name][1] for segment in self.segments if segment.name in sources]
        return self._gather({name: tensor for name, (tensor, _) in sources.items()}, factors)

    def _scatter(self, vector: Tensor, tensors: Mapping[str, Tensor]) -> None:
        slots, parts = self._pairs(vector, tensors)
        if slots:
            torch._foreach_copy_(parts, slots)
