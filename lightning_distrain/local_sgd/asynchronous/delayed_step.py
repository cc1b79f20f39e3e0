"""Applies an outer optimizer to weight changes that arrive one at a time."""

import torch
from torch import Tensor

from lightning_distrain.local_sgd.outer.base import Change, OuterOptimizer
from lightning_distrain.local_sgd.outer.spectrum import has_reduced_precision


class DelayedStep:
    """Generalises delayed Nesterov (Liu et al., arXiv 2401.09135) to any outer optimizer.

    Each change is applied at once, as its share of a mean. The rest of the outer step follows after as many changes
    as there are workers. So one change from each worker adds up to one ``OuterOptimizer.step``.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.velocity: Tensor | None = None
        self.gathered: Tensor | None = None
        """The sum of the shares since the last outer step."""
        self.count = 0
        self._squares = 0.0
        """The sum of the shares' squared norms."""

    def load(self, velocity: Tensor | None, gathered: Tensor | None, count: int) -> None:
        """Load a saved state. The gathered shares are taken to be orthogonal, as their norms are not saved."""
        self.velocity, self.gathered, self.count = velocity, gathered, count
        self._squares = 0.0 if gathered is None else float(gathered.norm()) ** 2

    def apply(self, outer: OuterOptimizer, change: Change, weights: Tensor) -> None:
        """Move ``weights`` by one worker's change, which is ``change.mean``."""
        share, at_once = change.mean / self._workers, 1.0 if outer.needs_agreement else outer.rate
        weights.add_(share, alpha=at_once)
        if not outer.momentum and not outer.needs_agreement:
            return
        self._squares += float(share.norm()) ** 2
        self.gathered = mean = share if self.gathered is None else self.gathered.add_(share)
        self.count += 1
        if self.count < self._workers:
            return
        pairs = self._squares * (self._workers - 1)
        agreement = (float(mean.norm()) ** 2 - self._squares) / pairs if pairs else 1.0
        weights.sub_(mean, alpha=at_once)
        # This is a server's thread, so it must not change the precision that the training thread computes in.
        dtype = torch.float64 if has_reduced_precision(mean) else mean.dtype
        change = change._replace(mean=mean.to(dtype), agreement=agreement)
        step, velocity = outer.step(change, None if self.velocity is None else self.velocity.to(dtype))
        weights.add_(step)
        self.load(None if velocity is None else velocity.to(mean.dtype), None, 0)
