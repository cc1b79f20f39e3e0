"""The outer optimizer, which turns the workers' weight changes into a step of the anchors."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class OuterRule:
    """SGD with Nesterov momentum on the mean change, as in DiLoCo (Douillard et al., arXiv 2311.08105).

    A rate of 1 without momentum is plain averaging.
    """

    rate: float
    momentum: float

    def step(self, mean: Tensor, velocity: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the step, in the memory of ``mean``, and the new velocity."""
        if self.momentum:
            velocity = (
                mean.clone() if velocity is None else torch.add(mean, velocity, alpha=self.momentum, out=velocity)
            )
            mean.add_(velocity, alpha=self.momentum)
        return mean if self.rate == 1 else mean.mul_(self.rate), velocity if self.momentum else None


class DelayedMomentum:
    """``OuterRule`` for changes that arrive one at a time (Liu et al., arXiv 2401.09135).

    Each is applied at once, as its share of a mean. The velocity moves only after as many as there are workers, or it
    would build up that many times too fast. One change from each worker adds up to one ``OuterRule.step``.
    """

    def __init__(self, rule: OuterRule, workers: int) -> None:
        self._rule, self._workers = rule, workers
        self.velocity: Tensor | None = None
        self.gathered: Tensor | None = None
        """The sum of the shares since the velocity last moved."""
        self.count = 0

    def apply(self, change: Tensor, weights: Tensor) -> None:
        rate, momentum, share = self._rule.rate, self._rule.momentum, 1 / self._workers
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
