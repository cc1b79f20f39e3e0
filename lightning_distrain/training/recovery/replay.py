"""Runs a hand-written loop through the steps that it has missed, without their work.

The loop's own counters, schedulers and branches cannot be handed over, but they come out right if its code is run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_distrain.training.update import Update

_KEPT_OUTPUTS = 16


class Replay:
    def __init__(self) -> None:
        self._outputs: dict[tuple[object, ...], Any] = {}
        self._zeros: dict[nn.Module, dict[Tensor, Tensor]] = {}

    def forward(self, module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An earlier output for inputs of these shapes, cut off from the weights."""
        inputs = tree_leaves((args, kwargs))
        key = (module, *(each.shape if isinstance(each, Tensor) else str(each)[:100] for each in inputs))
        if key not in self._outputs:
            if len(self._outputs) == _KEPT_OUTPUTS:
                del self._outputs[next(iter(self._outputs))]
            self._outputs[key] = tree_map_only(Tensor, _leaf, run(*args, **kwargs))
        if module not in self._zeros:
            self._zeros[module] = {each: torch.zeros_like(each) for each in module.parameters() if each.requires_grad}
        for parameter, zero in self._zeros[module].items():
            parameter.grad = zero
        return tree_map_only(Tensor, torch.clone, self._outputs[key])

    def step(self, update: Update, closure: Callable[[], Any] | None) -> Any:
        lane = update.lane
        update.optimizer._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns.
        update.did_update = lane.is_due
        update.updates += lane.is_due
        lane.micro_batch = 0 if lane.is_due else lane.micro_batch + 1
        with torch.enable_grad():
            return None if closure is None else closure()


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
