"""Finds out whether a loss has been divided by a sum over the workers, as scripts for stock DDP do with tokens."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.comm.in_step import is_count

_PASSED_THROUGH = ("Add", "Sub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack", "Sum", "Mean")
_MOST_NODES = 32
_TOLERANCE = 1e-4


class Normalisation:
    """Compares the constant factors at the end of the loss's autograd graph with the sums of the current step.

    A sum that was only logged is not among them.
    """

    def __init__(self) -> None:
        self.is_found = False
        self.counts_ones = False
        """Whether the loss has been divided by a sum of ones and zeros, which elsewhere are flags."""
        self._sums: list[tuple[Tensor, Tensor, int]] = []
        self._verdict = True
        """Whether the loss was normalised in the last step in which that was unambiguous."""
        self._unwatch: Callable[[], None] | None = None

    def begin_step(self) -> None:
        self.is_found, self._sums = False, []
        self.stop_watching()

    def note_sum(self, own: Tensor, total: Tensor, workers: int) -> None:
        self._sums.append((own.detach().flatten().clone(), total.detach().flatten().clone(), workers))
        self._watch_backward()

    def note_loss(self, loss: object) -> None:
        if not self._sums or not isinstance(loss, Tensor):
            return
        factors = list(_factors(loss.grad_fn))
        if None in factors:
            # A compiled or custom function hides its arithmetic, so assume that a summed count divides the loss.
            self.is_found |= any(is_count(total) and total.max() > workers for _, total, workers in self._sums)
        known = [each for each in factors if each is not None]
        for owns, totals, workers in self._sums:
            for own, total in zip(owns.tolist(), totals.tolist(), strict=True):
                self._compare(known, own, total, workers)

    def stop_watching(self) -> None:
        if self._unwatch is not None:
            self._unwatch()
            self._unwatch = None

    def _compare(self, factors: list[float], own: float, total: float, workers: int) -> None:
        divisors = [total / by for by in (1, workers, own, own * workers) if by and total]
        is_match = any(
            math.isclose(divisor, each, rel_tol=_TOLERANCE) or math.isclose(divisor * each, 1, rel_tol=_TOLERANCE)
            for divisor in divisors
            for each in factors
            if divisor != 1 or own * workers == total
        ) or (own == 0 and total > 0 and 0 in factors)
        if own * workers == total:
            # Dividing by the worker's own count would look the same, so decide by the earlier steps.
            self.is_found |= is_match and self._verdict
        elif is_match:
            self.is_found = self._verdict = True
            self.counts_ones |= total <= workers
        elif not self.is_found:
            self._verdict = False

    def _watch_backward(self) -> None:
        """Patch ``torch.autograd.backward`` to see the loss, as ``loss.backward()`` shows it to none of our hooks."""
        if self._unwatch is not None:
            return
        original = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self.stop_watching()
            self.note_loss(tensors)
            original(tensors, *args, **kwargs)

        torch.autograd.backward = backward
        self._unwatch = lambda: setattr(torch.autograd, "backward", original)


def _factors(root: Any) -> Iterator[float | None]:
    """Yield the constants that the loss's terms are multiplied or divided by, and None for a node that hides them."""
    nodes = [root]
    for node in nodes:
        if node is None or len(nodes) > _MOST_NODES:
            continue
        name, inputs = node.name(), [each for each, _ in node.next_functions]
        if name.startswith(("MulBackward", "DivBackward")):
            constants = [
                side
                for side, each in zip(("_saved_self", "_saved_other"), [*inputs, None], strict=False)
                if each is None
            ]
            for constant in (getattr(node, side, None) for side in constants):
                # A tensor of weights, such as a mask over the count, has the factor as its largest entry.
                if constant is not None and (values := torch.as_tensor(constant)).numel():
                    yield float(values.double().abs().max())
        elif isinstance(node, torch.autograd.function.BackwardCFunction):
            if math.prod(node._input_metadata[0].shape) == 1:  # type: ignore[attr-defined]
                yield None
            continue
        elif not name.startswith(tuple(f"{each}Backward" for each in _PASSED_THROUGH)):
            continue
        nodes += inputs
