"""Takes over an optimizer's ``step``, ``state_dict`` and ``load_state_dict``, for as long as it is set up."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_distrain.checkpoint import schema
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients import saved_state
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.registry import inner_optimizers, parameters_of
from lightning_distrain.patching import replace_method
from lightning_distrain.replica.optimizer_states import OptimizerStates

_MARK = "_is_distrain_optimizer"


def check_not_taken(optimizer: Optimizer) -> None:
    if getattr(optimizer, _MARK, False):
        raise ConfigurationError(
            "This optimizer has been set up already. If it spans several modules, wrap them in one."
        )


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """Move the optimizer's state to its parameters' devices by reloading it, in case the module has moved."""
    entries = (
        (each, *entry) for each, own in optimizer.state.items() if isinstance(own, dict) for entry in own.items()
    )
    if any(key != "step" and isinstance(value, Tensor) and value.device != each.device for each, key, value in entries):
        type(optimizer).load_state_dict(optimizer, type(optimizer).state_dict(optimizer))


def take_over(
    optimizer: Optimizer, update: OptimizerStep, states: OptimizerStates, run_step: Callable[..., Any], options: str
) -> ExitStack:
    """Patch the optimizer so that each step runs through ``run_step(update, step)``. Closing the result undoes it.

    A step of an inner optimizer counts as this one's if it comes from outside ``step``, as from SAM's ``second_step``.
    ``options`` names the settings that act in a step. If there are any, a step that bypasses both is refused.
    """
    is_stepping = False

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_stepping
        if is_stepping:
            return original(*args, **kwargs)
        is_stepping = True
        try:
            return run_step(update, lambda: update.step(original, *args, **kwargs))
        finally:
            is_stepping = False

    def refuse_bypass(other: Optimizer, *_: object) -> None:
        if is_stepping or update.group.steps or getattr(other, _MARK, False):
            return
        if set(parameters_of(other)) & set(parameters_of(optimizer)):
            raise ConfigurationError(
                f"{options} cannot take effect: the parameters of {type(optimizer).__name__} are stepped by a "
                f"{type(other).__name__} that was not set up. Set up the optimizer whose step() is called, or make it "
                f"the only optimizer among the attributes of {type(optimizer).__name__}.",
                on_all_workers=True,
            )

    def load_state_dict(original: Callable[..., Any], saved: dict[str, Any]) -> Any:
        if schema.KEY in saved:
            states.load(optimizer, saved[schema.KEY])
        return original(states.for_torch(optimizer, saved))

    def state_dict(original: Callable[..., Any]) -> Any:
        return original() | {schema.KEY: saved_state.replicated_state(update)}

    setattr(optimizer, _MARK, True)
    patches = ExitStack()
    patches.callback(delattr, optimizer, _MARK)
    for method in (step, load_state_dict, state_dict):
        patches.callback(replace_method(optimizer, method.__name__, method))
    # With several inner optimizers, one step would be counted several times.
    if len(inner := inner_optimizers(optimizer)) == 1 and not getattr(inner[0], _MARK, False):
        patches.callback(replace_method(inner[0], "step", step))
    if options:
        patches.callback(register_optimizer_step_pre_hook(refuse_bypass).remove)
    return patches
