"""``Rule``: the outer optimizer and the rate of local steps, as the config and a checkpoint decide them."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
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
        return self.outer.state() | {"inner_lr_scale": self.inner_lr_scale}

    def __str__(self) -> str:
        return f"at {self.inner_lr_scale:.3g} x the rate, " * (self.inner_lr_scale != 1) + str(self.outer)


def rule_for(config: DistributedConfig, optimizer: Optimizer, saved: Mapping[str, Any] | None = None) -> Rule:
    """Return the rule that the config asks for. What it leaves unset comes from the ``saved`` state, or the default."""
    settings, usual = config.local_steps, _usual_kind(config, optimizer)
    kept = None if saved is None else outer_from(saved)
    kind = usual
    if settings.chosen_outer is not None:
        kind = KINDS[settings.chosen_outer]
    elif kept is not None and (usual.needs_agreement or not kept.needs_agreement):
        kind = type(kept)
    if (outer := kept) is None or type(outer) is not kind:
        outer = kind.default(config.sync_frequency or 1, _is_like_adam(optimizer))
    given = {"rate": settings.outer_lr, "momentum": settings.outer_momentum}
    outer = replace(outer, **{name: value for name, value in given.items() if value is not None})
    return Rule(outer, settings.inner_lr_scale or (1.0 if saved is None else saved["inner_lr_scale"]))


def outer_from(state: Mapping[str, Any]) -> OuterOptimizer:
    """Return the outer optimizer that has this ``state``."""
    if (kind := KINDS.get(state["name"])) is None:
        raise CheckpointError(f"The checkpoint has an unknown outer optimizer, {state['name']!r}.", on_all_workers=True)
    return kind(**{each.name: state[each.name] for each in fields(kind) if each.name in state})


def rule_of_format_1(optimizer: Optimizer, replicas: int) -> dict[str, Any]:
    """Return the state of the rule that was the default when checkpoints did not store theirs."""
    return Rule(OuterOptimizer(), min(math.sqrt(replicas), 2.0) if _is_like_adam(optimizer) else 1.0).state()


def _usual_kind(config: DistributedConfig, optimizer: Optimizer) -> type[OuterOptimizer]:
    if config.sync_strategy == "asynchronous":
        # Stale changes can oscillate under outer momentum, unless the optimizer bounds its steps as Adam does.
        return Isotropic if _is_like_adam(optimizer) else OuterOptimizer
    # Any other registered policy does not measure the agreement that `Isotropic` needs.
    return OuterOptimizer if config.sync_strategy in POLICY_READS else Isotropic


def _is_like_adam(optimizer: Optimizer) -> bool:
    return all(group.get("lr") is not None and {"eps", "betas"} & group.keys() for group in optimizer.param_groups)
