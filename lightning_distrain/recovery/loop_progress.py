"""The progress of a hand-written loop, as its loaders and optimizers show it."""

import weakref
from typing import Any, Protocol

from lightning_distrain.recovery.loop_state import LoopState


class Loader(Protocol):
    """What recovery needs of a ``WorkerLoader``."""

    number: int

    def take_number(self, number: int) -> None: ...

    def state_between_passes(self) -> dict[str, Any]: ...

    def state_in_pass(self, alone: bool, is_for_joiner: bool) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...

    def announcements_heard(self) -> int: ...

    def note_meeting(self, heard: int) -> None: ...


class LoopProgress:
    def __init__(self) -> None:
        self.steps = 0
        """The number of calls of ``optimizer.step``."""
        self.state: LoopState | None = None
        """What the loop has given to ``restore``."""
        self.wants_checkpoint = False
        self.loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.running: dict[int, Loader] = {}
        """The loaders that are in a pass that may be training."""
        self.trained: set[int] = set()
        """The numbers of the loaders during whose passes a step has been taken."""

    def is_training(self, number: int) -> bool:
        """Return whether this loader is for training, and not evaluation. Before the first step, assume that it is."""
        return number in self.trained or not self.trained
