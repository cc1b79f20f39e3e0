"""Keeps a loop's own work after ``optimizer.step`` from counting when that step was held for further batches.

torch's schedulers do nothing until the next batch. The entries that were given to ``restore`` are put back then.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map

from lightning_distrain.patching import replace_on_class
from lightning_distrain.training.recovery.loop_state import LoopState


class Bookkeeping:
    def __init__(self, optimizers: Collection[Optimizer]) -> None:
        self.state: LoopState | None = None
        self.increments: dict[str, int] = {}
        """How much each counter grew between the last step and the next batch."""
        self._optimizers = optimizers
        self._at_start: dict[str, int] = {}
        """The counters at the step's first batch."""
        self._at_step: dict[str, int] | None = None
        self._growing: set[str] = set()
        self._undo: ExitStack | None = None

    def note_step(self, is_held: bool) -> None:
        if not is_held:
            self._at_step = self._counters()
            return
        if self._undo is not None:
            return
        self._undo = undo = ExitStack()
        for kind in set(_with_subclasses(LRScheduler)):
            if "step" in vars(kind):
                undo.callback(replace_on_class(kind, "step", self._step_unless_held))
        undo.callback(load_group_settings, list(self._optimizers), group_settings(self._optimizers))
        if self.state is not None:
            undo.callback(self.state.load_state_dict, copied(self.state.state_dict(objects_only=True)))
            # So that the rest of the loop's body counts up to where it was, and does not take this for the last step.
            earlier = {key: value - self.increments.get(key, 0) for key, value in self._at_start.items()}
            self.state.load_state_dict(earlier)
            undo.callback(self.state.load_state_dict, self._at_start)

    def undo_held_step(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def before_batch(self) -> None:
        if self._undo is not None:
            self.undo_held_step()
        elif self._at_step is not None:
            earlier, self._at_start = self._at_start, (now := self._counters())
            self._growing = {key for key, value in now.items() if value > earlier.get(key, value)}
            self.increments = {key: now[key] - value for key, value in self._at_step.items() if key in now}
        self._at_step = None

    def begin_pass(self) -> None:
        self._at_start, self._at_step = self._counters(), None

    def counters_at_boundary(self) -> dict[str, int]:
        """Return the counters that grow with the steps as they were before the current step, or will be after it."""
        if self._at_step is None:
            return {key: value for key, value in self._at_start.items() if key in self._growing}
        return {
            key: value + self.increments.get(key, 0) for key, value in self._at_step.items() if key in self._growing
        }

    def _counters(self) -> dict[str, int]:
        return {} if self.state is None else self.state.counters()

    def _step_unless_held(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is_held = any(groups is each.param_groups for each in self._optimizers)
        return None if is_held else original(scheduler, *args, **kwargs)


def group_settings(optimizers: Collection[Optimizer]) -> list[list[dict[str, Any]]]:
    def of(group: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}

    return [list(map(of, each.param_groups)) for each in optimizers]


def load_group_settings(optimizers: Collection[Optimizer], settings: list[list[dict[str, Any]]]) -> None:
    for optimizer, groups in zip(optimizers, settings, strict=False):
        for group, own in zip(optimizer.param_groups, groups, strict=False):
            group.update(own)


@torch.no_grad()
def copied(entries: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy with its tensors on the CPU, as the device's memory is usually full."""
    copies: dict[str, Any] = tree_map(
        lambda leaf: leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else copy.deepcopy(leaf), entries
    )
    return copies


def _with_subclasses(kind: type[LRScheduler]) -> Iterator[type[LRScheduler]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)
