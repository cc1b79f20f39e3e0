"""The default outer optimizer, after IsoLoCo (arXiv 2607.03011)."""

from typing import Self

from torch import Tensor
from torch.linalg import vector_norm

from lightning_distrain.local_sgd.outer.base import Change
from lightning_distrain.local_sgd.outer.nesterov import Nesterov
from lightning_distrain.local_sgd.outer.spectrum import flatten_spectrum

# Between these agreements, the step turns into the plain average.
_NOISY, _UNANIMOUS = 0.6, 0.85


class Isotropic(Nesterov):
    """Makes the singular values of each matrix's mean change nearly equal, and then applies Nesterov momentum.

    The longer step makes up for the noise that cancels in the mean. Where the replicas agree, little has cancelled,
    and outer momentum on top of the optimizer's own would overshoot and could diverge. So there the mean is applied as
    it is. Embeddings and vectors are not flattened, and a row that no worker has changed does not move.
    """

    name, needs_agreement = "isotropic", True

    @classmethod
    def default(cls, period: int) -> Self:
        return cls(rate=min(2.0, 1.3 * max(1.0, period / 10) ** 0.4), momentum=0.6)

    def step(self, change: Change, velocity: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mean, plain_share = change.mean, max(0.0, (change.agreement - _NOISY) / (_UNANIMOUS - _NOISY))
        if plain_share >= 1 or not mean.numel():
            return mean, None
        is_flattened = mean.dim() > 1 and not change.is_embedding and not mean.is_complex()
        step, velocity = super().step(Change(flatten_spectrum(mean) if is_flattened else mean.clone()), velocity)
        if plain_share:
            step.lerp_(mean, plain_share)
            velocity = None if velocity is None else velocity.mul_(1 - plain_share)
        if mean.dim() > 1:
            step.mul_(vector_norm(mean, dim=tuple(range(1, mean.dim())), keepdim=True) > 0)
        return step, velocity
