"""The settings of local steps, and of asynchronous training."""

from dataclasses import dataclass, fields
from functools import partial

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import as_number, parse_choice, parse_count, parse_fields

OUTER_SETTINGS = ("outer_optimizer", "outer_lr", "outer_momentum")
POLICY_SETTINGS = ("compression", "auto_tune", *OUTER_SETTINGS, "fragments", "overlap")
"""The settings that take effect only if the sync policy acts on them."""
POLICY_READS: dict[str, tuple[str, ...]] = {}
"""For each value of ``sync_strategy`` that names a sync policy, those that it acts on. See ``register_policy``."""
OUTER_OPTIMIZERS = ("isotropic", "nesterov", "average")
_CHANGE_NOTHING = {"outer_lr": 1, "outer_momentum": 0}
_STALENESS_PER_WORKER = 8


@dataclass(frozen=True, kw_only=True)
class LocalSteps:
    """The settings that apply with ``sync_frequency`` above 1, or with the asynchronous strategy."""

    inner_lr_scale: float | None = None
    """Multiplies the learning rate of local steps. None: 1, or what a resumed checkpoint had."""

    outer_optimizer: str | None = None
    """``isotropic``, ``nesterov`` or ``average``. None: ``nesterov`` if the next two are given, else the default."""

    outer_lr: float | None = None
    """The outer optimizer's learning rate. None: its default."""

    outer_momentum: float | None = None
    """The outer optimizer's momentum. None: its default."""

    start: int = 0
    """The number of updates before local steps begin. Until then, gradients are averaged at every step."""

    fragments: int = 1
    """The number of parts in which the model is exchanged. They take turns within the period."""

    overlap: int = 0
    """The number of steps that a worker takes while an exchange is under way."""

    max_staleness: int | None = None
    """Asynchronous: the most pushes by others between two pushes of one worker. None: 8 for each other worker."""

    def __post_init__(self) -> None:
        parse_fields(
            self,
            LocalSteps,
            "local_steps.",
            outer_optimizer=partial(parse_choice, choices=OUTER_OPTIMIZERS),
            outer_momentum=_parse_momentum,
            max_staleness=partial(parse_count, minimum=0),
        )

    @property
    def chosen_outer(self) -> str | None:
        """The name of the outer optimizer that these settings ask for, if any."""
        return self.outer_optimizer or (None if self.outer_lr is self.outer_momentum is None else "nesterov")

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

    def check(self, sync_strategy: str, period: int, is_period_tuned: bool) -> None:
        """Raise if a setting cannot take effect. ``is_period_tuned`` means that ``auto_tune`` may choose a period."""
        given = [setting.name for setting in fields(self) if getattr(self, setting.name) != setting.default]
        # A saved config file spells out these values, even for a job without local steps.
        given = [name for name in given if getattr(self, name) != _CHANGE_NOTHING.get(name)]
        for name in given:
            if cause := self._obstacle(name, sync_strategy, period, is_period_tuned):
                raise ConfigurationError(f"local_steps.{name}={getattr(self, name)} cannot take effect: {cause}.")
        if self.fragments * max(1, self.overlap) > period:
            raise ConfigurationError(
                f"local_steps.fragments={self.fragments} and local_steps.overlap={self.overlap} need a sync_frequency "
                f"of {self.fragments * max(1, self.overlap)} or more, not {period}: "
                "one fragment must arrive before the next leaves."
            )

    def _obstacle(self, name: str, sync_strategy: str, period: int, is_period_tuned: bool) -> str | None:
        """Return why the setting ``name`` cannot take effect, or None if it can."""
        is_asynchronous = sync_strategy == "asynchronous"
        if name == "max_staleness" and not is_asynchronous:
            return "only sync_strategy=asynchronous has stale weights"
        if name in ("start", "fragments") and is_asynchronous:
            return "asynchronous workers have no steps in common"
        if name in _CHANGE_NOTHING and self.outer_optimizer == "average":
            return "outer_optimizer=average has no settings"
        is_bare_nesterov = self.outer_optimizer == "nesterov" and self.outer_lr is self.outer_momentum is None
        if name == "outer_optimizer" and is_bare_nesterov:
            return "without outer_lr or outer_momentum, it is the plain average. Try 0.7 and 0.9"
        if is_period_tuned and name in ("inner_lr_scale", *OUTER_SETTINGS):
            return None
        if period == 1 and sync_strategy not in POLICY_READS:
            return "there are no local steps. Set sync_frequency above 1"
        return None if takes_effect(name, sync_strategy) else f"sync_strategy={sync_strategy} does not read it"


def takes_effect(setting: str, sync_strategy: str) -> bool:
    return setting not in POLICY_SETTINGS or setting in POLICY_READS.get(sync_strategy, POLICY_SETTINGS)


def _parse_momentum(name: str, value: object) -> float:
    number = as_number(value)
    if number is None or not 0 <= number < 1:
        raise ConfigurationError(f"{name} must be a number from 0 to below 1, got {value!r}.")
    return number
