"""The servers' outer optimizer."""

from torch import Tensor

from lightning_distrain.local_sgd.outer.base import OuterOptimizer


class DelayedMomentum:
    """``Nesterov`` for changes that arrive one at a time (Liu et al., arXiv 2401.09135).

    Each is applied at once, as its share of a mean. The velocity moves only after as many as there are workers, or it
    would build up that many times too fast. One change from each worker adds up to one ``Nesterov.step``.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.velocity: Tensor | None = None
        self.gathered: Tensor | None = None
        """The sum of the shares since the velocity last moved."""
        self.count = 0

    def apply(self, outer: OuterOptimizer, change: Tensor, weights: Tensor) -> None:
        rate, momentum, share = outer.rate, outer.momentum, 1 / self._workers
        weights.add_(change, alpha=rate * share)
        if not momentum:
            return
        self.gathered = change * share if self.gathered is None else self.gathered.add_(change, alpha=share)
        self.count += 1
        if self.count >= self._workers:
            self.velocity = (
                self.gathered if self.velocity is None else self.gathered.add_(self.velocity, alpha=momentum)
            )
            self.gathered, self.count = None, 0
            weights.add_(self.velocity, alpha=rate * momentum)
