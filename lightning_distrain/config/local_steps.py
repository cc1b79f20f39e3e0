"""The settings of local steps, and of asynchronous training."""

import math
from dataclasses import dataclass, fields
from functools import partial

from torch.optim import Optimizer

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import as_number, parse_count, parse_fields

POLICY_SETTINGS = ("compression", "auto_tune", "outer_lr", "outer_momentum", "fragments", "overlap")
"""The settings that take effect only if the sync policy acts on them."""
POLICY_READS: dict[str, tuple[str, ...]] = {}
"""For each value of ``sync_strategy`` that names a sync policy, those that it acts on. See ``register_policy``."""
_LARGEST_RATE_SCALE = 2.0
_STALENESS_PER_WORKER = 8


@dataclass(frozen=True, kw_only=True)
class LocalSteps:
    """The settings that apply with ``sync_frequency`` above 1, or with the asynchronous strategy."""

    inner_lr_scale: float | None = None
    """Multiplies the learning rate of local steps. None: sqrt(replicas), up to 2, for optimizers like Adam."""

    outer_lr: float = 1.0
    """The outer optimizer's learning rate. 1, without momentum, is plain averaging."""

    outer_momentum: float = 0.0
    """The outer optimizer's Nesterov momentum."""

    start: int = 0
    """The number of updates before local steps begin. Until then, gradients are averaged at every step."""

    fragments: int = 1
    """The number of parts in which the model is exchanged. They take turns within the period."""

    overlap: int = 0
    """The number of steps that a worker takes while an exchange is under way."""

    max_staleness: int | None = None
    """Asynchronous: the most pushes by others between two pushes of one worker. None: 8 for each other worker."""

    def __post_init__(self) -> None:
        from_zero = partial(parse_count, minimum=0)
        parse_fields(self, LocalSteps, "local_steps.", outer_momentum=_parse_momentum, max_staleness=from_zero)

    def rate_scale(self, optimizer: Optimizer, replicas: int) -> float:
        """Return the factor by which local steps multiply the learning rate."""
        if self.inner_lr_scale is not None:
            return self.inner_lr_scale
        groups = optimizer.param_groups
        # Adam divides by the gradient's size, which is mostly noise, so each of n replicas steps sqrt(n) times shorter.
        normalises = all(group.get("lr") is not None and {"eps", "betas"} & group.keys() for group in groups)
        return min(math.sqrt(replicas), _LARGEST_RATE_SCALE) if normalises else 1.0

    def staleness_limit(self, workers: int) -> int:
        if self.max_staleness is None:
            return _STALENESS_PER_WORKER * (workers - 1)
        if self.max_staleness < workers - 1:
            raise ConfigurationError(
                f"local_steps.max_staleness={self.max_staleness} cannot be kept: when {workers} workers only take "
                f"turns, each push is already {workers - 1} behind.",
                on_all_workers=True,
            )
        return self.max_staleness

    def check(self, sync_strategy: str, period: int) -> None:
        given = [setting.name for setting in fields(self) if getattr(self, setting.name) != setting.default]
        is_asynchronous = sync_strategy == "asynchronous"
        for name in given:
            if name == "max_staleness" and not is_asynchronous:
                cause = "only sync_strategy=asynchronous has stale weights"
            elif name in ("start", "fragments") and is_asynchronous:
                cause = "asynchronous workers have no steps in common"
            elif period == 1 and sync_strategy not in POLICY_READS:
                cause = "there are no local steps. Set sync_frequency above 1"
            elif not takes_effect(name, sync_strategy):
                cause = f"sync_strategy={sync_strategy} does not read it"
            else:
                continue
            raise ConfigurationError(f"local_steps.{name}={getattr(self, name)} cannot take effect: {cause}.")
        if self.fragments * max(1, self.overlap) > period:
            raise ConfigurationError(
                f"local_steps.fragments={self.fragments} and local_steps.overlap={self.overlap} need a sync_frequency "
                f"of {self.fragments * max(1, self.overlap)} or more, not {period}: "
                "one fragment must arrive before the next leaves."
            )


def takes_effect(setting: str, sync_strategy: str) -> bool:
    return setting not in POLICY_SETTINGS or setting in POLICY_READS.get(sync_strategy, POLICY_SETTINGS)


def _parse_momentum(name: str, value: object) -> float:
    number = as_number(value)
    if number is None or not 0 <= number < 1:
        raise ConfigurationError(f"{name} must be a number from 0 to below 1, got {value!r}.")
    return number
