"""Converts the steps of a pass into places in its stream, also after a resume that has divided the stream anew."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """The point from which a pass counts its steps. It is the stream's start, except after such a resume."""

    step: int = 0
    used: int = 0
    """The number of units used before that step. They are the first in the stream, apart from ``owed``."""
    owed: tuple[int, ...] = ()
    """The ascending places of earlier units that have not been trained on. They come first."""

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Origin":
        """Return the origin in a stream's saved state."""
        step, used, _ = state.get("origin", (0, 0, None))
        return cls(step, used, tuple(state.get("owed", ())))

    def state(self, units_per_step: int) -> dict[str, Any]:
        return {"origin": [self.step, self.used, units_per_step], "owed": list(self.owed)}

    def used_at(self, step: int, units_per_step: int) -> int:
        return self.used + (step - self.step) * units_per_step

    def step_at(self, used: int, units_per_step: int) -> int:
        return self.step + (used - self.used) // units_per_step

    def owed_at(self, used: int) -> tuple[int, ...]:
        """Return the places that are still owed once ``used`` units have been used."""
        return self.owed[max(0, used - self.used) :]

    def moved(self, step: int, used: int, untrained: Iterable[int] = ()) -> "Origin":
        """Return an origin at ``step``, which owes again those of the ``used`` units that have these numbers."""
        earlier = dict(enumerate(self.owed, self.used))
        owed = sorted([*self.owed_at(used), *(earlier.get(number, number) for number in untrained)])
        used += len(self.owed_at(used)) - len(owed)
        while owed and owed[-1] == used + len(owed) - 1:  # It comes next anyway.
            owed.pop()
        return Origin(step, used, tuple(owed))
