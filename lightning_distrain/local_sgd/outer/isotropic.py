"""The default outer optimizer, after IsoLoCo (arXiv 2607.03011)."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_distrain.local_sgd.outer.base import Change
from lightning_distrain.local_sgd.outer.nesterov import Nesterov
from lightning_distrain.local_sgd.outer.spectrum import flatten_spectrum

# Between these agreements, the step turns into the plain average.
_NOISY, _UNANIMOUS = 0.6, 0.85
# A change that is a small share of its matrix, as in fine-tuning, is mostly left as it is. Its largest singular values
# are then steady progress, which flattening would cut off, and not an oscillation.
_SMALL, _LARGE, _MOST_RAW_SHARE = 0.005, 0.015, 0.6
# A thin matrix, such as a LoRA factor, can change by much of its own size in a period. A longer step would overshoot,
# so between these shares of its size, the step turns into the plain average.
_THIN, _FAST, _TOO_FAST = 16, 0.15, 0.45


@dataclass(frozen=True)
class Isotropic(Nesterov):
    """Makes the singular values of each matrix's mean change nearly equal, and then applies Nesterov momentum.

    The longer step makes up for the noise that cancels in the mean. Where the replicas agree, little has cancelled,
    and outer momentum on top of the optimizer's own would overshoot and could diverge. So there the mean is applied as
    it is. Embeddings and vectors are not flattened, and an entry that no worker has changed does not move.
    """

    name, needs_agreement = "isotropic", True
    least_raw_share: float = 0.0
    """The share of every matrix's change that is not flattened."""

    @classmethod
    def default(cls, period: int, is_like_adam: bool) -> Self:
        if is_like_adam:
            return cls(rate=min(2.0, 1.3 * max(1.0, period / 10) ** 0.4), momentum=0.6)
        # The mean of SGD's steps is already near the step on the combined batch, so there is less to make up for.
        return cls(rate=1.0, momentum=0.5, least_raw_share=0.5)

    def step(self, change: Change, velocity: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mean, plain_share = change.mean, _plain_share(change)
        if not mean.numel() or (not isinstance(plain_share, Tensor) and plain_share >= 1):
            return mean, None
        step, velocity = super().step(change._replace(mean=self._direction(change)), velocity)
        if isinstance(plain_share, Tensor) or plain_share:
            step.lerp_(mean, plain_share)
            velocity = None if velocity is None else velocity.mul_(1 - plain_share)
        return step.mul_(mean.sgn().abs()), velocity

    def _direction(self, change: Change) -> Tensor:
        mean = change.mean
        if mean.dim() < 2 or change.is_embedding or mean.is_complex():
            return mean.clone()
        size = (mean.norm() / change.anchor_norm).nan_to_num_(0)
        raw_share = ((_LARGE - size) / (_LARGE - _SMALL)).clamp_(0, 1).mul_(_MOST_RAW_SHARE)
        return flatten_spectrum(mean, raw_share.clamp_min_(self.least_raw_share))


def _plain_share(change: Change) -> Tensor | float:
    """Return the share of the plain average in the step. It is a tensor where reading it would wait for a GPU."""
    mean, share = change.mean, max(0.0, (change.agreement - _NOISY) / (_UNANIMOUS - _NOISY))
    if share >= 1 or mean.dim() != 2 or change.is_embedding or max(mean.shape) < _THIN * min(mean.shape):
        return share
    size = (mean.norm() / change.anchor_norm).nan_to_num_(0)
    if mean.is_cpu or mean.is_complex():
        return max(share, (float(size) - _FAST) / (_TOO_FAST - _FAST))
    return ((size - _FAST) / (_TOO_FAST - _FAST)).clamp_(share, 1)
