"""``Rule``: the outer optimizer and the rate of local steps, as the config and a checkpoint decide them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_distrain.config import DistributedConfig
from lightning_distrain.config.local_steps import POLICY_READS
from lightning_distrain.errors import CheckpointError
from lightning_distrain.local_sgd.outer.base import OuterOptimizer
from lightning_distrain.local_sgd.outer.isotropic import Isotropic
from lightning_distrain.local_sgd.outer.nesterov import Nesterov

KINDS = {kind.name: kind for kind in (Isotropic, Nesterov, OuterOptimizer)}


class Rule(NamedTuple):
    outer: OuterOptimizer
    inner_lr_scale: float

    def state(self) -> dict[str, Any]:
        return {"name": self.outer.name, **vars(self.outer), "inner_lr_scale": self.inner_lr_scale}

    def __str__(self) -> str:
        return f"at {self.inner_lr_scale:.3g} x the rate, " * (self.inner_lr_scale != 1) + str(self.outer)


def rule_for(config: DistributedConfig, optimizer: Optimizer, saved: Mapping[str, Any] | None = None) -> Rule:
    """Return the rule that the config asks for. What it leaves unset comes from the ``saved`` state, or the default."""
    settings, is_asynchronous = config.local_steps, config.sync_strategy == "asynchronous"
    measures_agreement = is_asynchronous or config.sync_strategy not in POLICY_READS
    # Stale changes with outer momentum can oscillate, unless the optimizer bounds its steps as Adam does.
    usual = Isotropic if measures_agreement and (_is_like_adam(optimizer) or not is_asynchronous) else OuterOptimizer
    outer = KINDS[settings.chosen_outer or usual.name].default(config.sync_frequency or 1)
    if settings.chosen_outer is not None:
        given = {"rate": settings.outer_lr, "momentum": settings.outer_momentum}
        outer = replace(outer, **{name: value for name, value in given.items() if value is not None})
    elif saved is not None and saved["name"] not in KINDS:
        raise CheckpointError(f"The checkpoint has an unknown outer optimizer, {saved['name']!r}.", on_all_workers=True)
    elif saved is not None and (measures_agreement or not KINDS[saved["name"]].needs_agreement):
        outer = KINDS[saved["name"]](saved["rate"], saved["momentum"])
    return Rule(outer, settings.inner_lr_scale or (1.0 if saved is None else saved["inner_lr_scale"]))


def rule_of_format_1(optimizer: Optimizer, replicas: int) -> dict[str, Any]:
    """Return the state of the rule that was the default when checkpoints did not store theirs."""
    return Rule(OuterOptimizer(), min(math.sqrt(replicas), 2.0) if _is_like_adam(optimizer) else 1.0).state()


def _is_like_adam(optimizer: Optimizer) -> bool:
    return all(group.get("lr") is not None and {"eps", "betas"} & group.keys() for group in optimizer.param_groups)
