"""Computes a batch's loss on the last stage of a pipeline, where its outputs arrive micro-batch by micro-batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from lightning_distrain.model_parallel.base import refusal


class MicroBatch(NamedTuple):
    inputs: tuple[Any, Any]
    targets: Any
    size: int
    real: int
    """The number of samples, from the first, that are not padding."""
    share: float
    """The real samples as a fraction of the whole batch."""


class SummedLoss:
    """Adds up the micro-batches' losses, each times its share of the samples. The loss must be a mean over samples."""

    def __init__(self, loss: Callable[..., Tensor], batches: list[MicroBatch]) -> None:
        self.total: Tensor | None = None
        self._loss, self._batches = loss, batches

    def of(self, index: int, output: Any) -> Tensor:
        """Return a number whose backward pass gives this micro-batch's ``output`` its gradient."""
        batch = self._batches[index]
        value = self._checked(tree_map_only(Tensor, partial(_real_rows, batch), output), batch.targets) * batch.share
        self.total = value.detach() + (0 if self.total is None else self.total)
        return value

    def _checked(self, output: Any, targets: Any) -> Tensor:
        value = self._loss(output, targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise refusal(
                f"model_parallel.loss must give a tensor of one element, got {getattr(value, 'shape', value)}."
            )
        return value.reshape(())


class WholeLoss(SummedLoss):
    """Computes any loss once, on all outputs. So every forward pass must come before the first backward pass."""

    def __init__(self, loss: Callable[..., Tensor], batches: list[MicroBatch], targets: Any) -> None:
        super().__init__(loss, batches)
        self._targets = targets
        self._copies: list[list[Any]] = []
        """The leaves of each micro-batch's output, detached from the model."""

    def of(self, index: int, output: Any) -> Tensor:
        batch = self._batches[index]
        tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
        if not any(each.dim() for each in tensors) or any(each.dim() and len(each) % batch.size for each in tensors):
            raise refusal(
                "With set_batch_weight or ignored targets, a pipeline computes the loss on the outputs of the whole "
                "batch, so they must have the batch as their first dimension. Compute the loss in model_parallel.loss, "
                "not in the model."
            )
        # A single number, such as an auxiliary loss, becomes the mean over the micro-batches.
        output = tree_map_only(
            Tensor, lambda each: _real_rows(batch, each) if each.dim() else each * batch.share, output
        )
        leaves, structure = tree_flatten(output)
        copies = tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), leaves)
        self._copies.append(copies)
        if len(self._copies) == len(self._batches):
            columns = zip(*self._copies, strict=True)
            joined = list(map(_joined, columns))
            value = self._checked(tree_unflatten(joined, structure), self._targets)
            self.total = value.detach()
            with torch.autocast(value.device.type, enabled=False):
                value.backward()
        pairs = [(leaf, copy) for leaf, copy in zip(leaves, copies, strict=True) if isinstance(leaf, Tensor)]
        result: Tensor = _Deferred.apply([copy for _, copy in pairs], *(leaf for leaf, _ in pairs))
        return result


class _Deferred(torch.autograd.Function):
    """Gives the outputs, in backward, the gradients that their detached copies got from the whole batch's loss."""

    @staticmethod
    def forward(context: Any, copies: list[Tensor], *outputs: Tensor) -> Tensor:
        context.copies = copies
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each.grad for each in context.copies)


def _joined(parts: tuple[Any, ...]) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat(parts) if parts[0].dim() else torch.stack(parts).sum()


def _real_rows(batch: MicroBatch, output: Tensor) -> Tensor:
    if batch.real == batch.size:
        return output
    if output.shape[:1] != (batch.size,):
        raise refusal(
            f"The batch does not divide into equal micro-batches, and an output of shape {list(output.shape)} has no "
            "row for each sample. Use drop_last=True, and a batch size that is a multiple of micro_batches."
        )
    return output[: batch.real]
