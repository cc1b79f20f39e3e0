"""Hooks an optimizer's parameters as soon as it has them.

One that is outside the modules may get a pass's first gradient, before any other hook has begun that pass.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_distrain.gradients.hooks import BackwardHooks
from lightning_distrain.gradients.registry import parameters_of

_HOOKS = "_distrain_hooks"


def watch(optimizer: Optimizer, hooks: BackwardHooks) -> Callable[[], None]:
    """Hook the optimizer's parameters, and those that ``add_param_group`` adds until the result is called."""
    setattr(optimizer, _HOOKS, hooks)
    _hook_parameters(optimizer)
    return lambda: delattr(optimizer, _HOOKS)


def add_param_group(original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    """Call ``Optimizer.add_param_group``, and hook the new parameters if the optimizer is watched."""
    original(optimizer, *args, **kwargs)
    _hook_parameters(optimizer)


def _hook_parameters(optimizer: Optimizer) -> None:
    if (hooks := getattr(optimizer, _HOOKS, None)) is not None:
        for parameter in parameters_of(optimizer):
            hooks.watch_parameter(parameter)
