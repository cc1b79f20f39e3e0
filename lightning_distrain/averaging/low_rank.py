"""The bucket for PowerSGD, which all-reduces the two low-rank factors one after the other."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, CompressedBucket, Inputs
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.transport import Transfer
from lightning_distrain.compression import ErrorFeedback
from lightning_distrain.compression.powersgd import PowerSGDCompressor, as_matrix_shape, guess, orthonormal_rows


class LowRankBucket(CompressedBucket):
    """Averages with PowerSGD. It needs no check for inf and NaN, as they spread to the factors."""

    def __init__(
        self, templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: PowerSGDCompressor
    ) -> None:
        super().__init__(templates, link, feedback)
        self._compressor = compressor

    def start(self, inputs: Inputs) -> None:
        self._unit, share = inputs.unit, inputs.weight / inputs.unit
        matrices = {
            name: self._corrected(name, inputs).view(as_matrix_shape(like.shape))
            for name, like in self.templates.items()
        }
        first_sum, lefts = self._factors(matrices, side=0)
        second_sum, rights = self._factors(matrices, side=1)
        self._lefts, self._rights = lefts, rights
        for name, matrix in matrices.items():
            torch.mm(
                guess(matrix, self._compressor.rank, self._feedback.warm_starts.get(name)), matrix.T, out=lefts[name]
            )

        def project() -> Transfer:
            for name, matrix in matrices.items():
                left = lefts[name].copy_(orthonormal_rows(lefts[name]))
                torch.mm(left, matrix, out=rights[name])
                if share:
                    matrix.addmm_(left.T, rights[name], alpha=-1)
            return self._link.second.all_reduce(second_sum.mul_(share), LABEL)

        self._transfer = self._link.relay(self._transport.all_reduce(first_sum.mul_(share), LABEL), project)

    def _decode(self, name: str, total: Tensor, weights: list[float], multiplier: float) -> None:
        right, factor = self._rights[name], multiplier * self._unit / sum(weights)
        torch.mm(self._lefts[name].T, right * factor, out=total.view(as_matrix_shape(total.shape)))
        self._feedback.stage_warm_start(name, right)

    def _factors(self, matrices: dict[str, Tensor], side: int) -> tuple[Tensor, dict[str, Tensor]]:
        rank = self._compressor.rank
        sizes = [rank * matrix.shape[side] for matrix in matrices.values()]
        buffer = next(iter(matrices.values())).new_empty(sum(sizes))
        return buffer, {name: part.view(rank, -1) for name, part in zip(matrices, buffer.split(sizes), strict=True)}
