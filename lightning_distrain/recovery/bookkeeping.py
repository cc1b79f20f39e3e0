"""Undoes what a loop does after ``optimizer.step`` if that step was held for a lost worker's batches.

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

from lightning_distrain.patching import replace_function
from lightning_distrain.recovery.loop_state import LoopState


class Bookkeeping:
    def __init__(self, optimizers: Collection[Optimizer]) -> None:
        self.state: LoopState | None = None
        self.habits: dict[str, Any] = {"per_step": {}, "after_step": {}, "schedulers": [], "counts_batches": False}
        """What the loop has been seen to do: how much each counter grows in all of a step and after the optimizer's
        call, which schedulers follow that call, and whether it ends after a number of batches that it counts itself."""
        self._optimizers = optimizers
        self._at_start: dict[str, Any] = {}
        """The loop's numeric entries at the step's first batch."""
        self._at_step: dict[str, Any] | None = None
        self._schedulers_at_step: dict[str, int] = {}
        self._held_calls = 0
        self._undo: ExitStack | None = None

    def note_step(self, is_held: bool) -> None:
        if not is_held:
            self._at_step, self._schedulers_at_step = self._numbers(), self._schedulers()
            return
        if self._undo is not None:
            return
        self._held_calls += 1
        self._undo = undo = ExitStack()
        for kind in set(_with_subclasses(LRScheduler)):
            if "step" in vars(kind):
                undo.callback(replace_function(kind, "step", self._step_unless_held))
        undo.callback(load_group_settings, list(self._optimizers), group_settings(self._optimizers))
        if self.state is not None:
            undo.callback(self.state.load_state_dict, copied(self.state.objects()))
            for history in self.state.histories():
                undo.callback(history.__delitem__, slice(len(history), None))
            # Rewind the counters, so that the rest of the loop's body does not take this for the last step.
            after = self.habits["after_step"]
            self.state.load_state_dict({key: value - after.get(key, 0) for key, value in self._at_start.items()})
            undo.callback(self.state.load_state_dict, self._at_start)

    def undo_held_step(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def before_batch(self) -> None:
        if self._undo is not None:
            self.undo_held_step()
        elif self._at_step is not None:
            now = self._numbers()
            self._note_habits(_growth(self._at_start, now), _growth(self._at_step, now))
            self._at_start, self._held_calls = now, 0
        self._at_step = None

    def begin_pass(self) -> None:
        self._at_start, self._at_step = self._numbers(), None

    def counters_at_boundary(self) -> dict[str, int]:
        """Return the step counters' values from before this step or, once the optimizer has run, from after it."""
        growing, after = [key for key, each in self.habits["per_step"].items() if each > 0], self.habits["after_step"]
        if self._at_step is None:
            return {key: self._at_start[key] for key in growing if key in self._at_start}
        return {key: self._at_step[key] + after.get(key, 0) for key in growing if key in self._at_step}

    def complete_step(self) -> dict[str, Any]:
        """After an error, step the schedulers that the loop would have stepped next, and return their states."""
        schedulers = {} if self.state is None or self._at_step is None else self.state.schedulers()
        due = [key for key in self.habits["schedulers"] if key in schedulers]
        behind = [key for key in due if schedulers[key].last_epoch == self._schedulers_at_step.get(key)]
        for key in behind:
            schedulers[key].step()
        return {key: schedulers[key].state_dict() for key in behind}

    def _note_habits(self, in_step: dict[str, int], after_step: dict[str, int]) -> None:
        moved = _growth(self._schedulers_at_step, self._schedulers())
        self.habits |= {"after_step": after_step, "schedulers": [key for key, count in moved.items() if count]}
        if not self._held_calls:
            self.habits["per_step"] = in_step
            return
        # A counter as in `for step in range(...)` cannot be rewound. If there is no other, it ends the loop.
        usual = self.habits["per_step"]
        counted = [0 < count == usual.get(key, 0) * (self._held_calls + 1) for key, count in in_step.items()]
        self.habits["counts_batches"] |= bool(counted) and all(counted)

    def _numbers(self) -> dict[str, Any]:
        return {} if self.state is None else self.state.numbers()

    def _schedulers(self) -> dict[str, int]:
        return {} if self.state is None else {key: each.last_epoch for key, each in self.state.schedulers().items()}

    def _step_unless_held(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is_held = any(groups is each.param_groups for each in self._optimizers)
        return None if is_held else original(scheduler, *args, **kwargs)


def _growth(before: dict[str, Any], after: dict[str, Any]) -> dict[str, int]:
    return {key: value - before[key] for key, value in after.items() if type(value) is type(before.get(key)) is int}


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
