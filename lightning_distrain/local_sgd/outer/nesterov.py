"""The outer optimizer of DiLoCo (Douillard et al., arXiv 2311.08105)."""

import torch
from torch import Tensor

from lightning_distrain.local_sgd.outer.base import Change, OuterOptimizer


class Nesterov(OuterOptimizer):
    """SGD with Nesterov momentum on the mean change."""

    name = "nesterov"

    def step(self, change: Change, velocity: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mean = change.mean
        if not self.momentum:
            return mean.mul_(self.rate), None
        velocity = mean.clone() if velocity is None else torch.add(mean, velocity, alpha=self.momentum, out=velocity)
        return mean.add_(velocity, alpha=self.momentum).mul_(self.rate), velocity
