"""``OuterOptimizer``: the interface of an outer optimizer, and the plain average."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor


class Change(NamedTuple):
    """What the workers did to one tensor since its last exchange."""

    mean: Tensor
    """The weighted mean of their changes. An outer optimizer may overwrite it."""
    anchor_norm: Tensor | float
    is_embedding: bool = False
    agreement: float = 1.0
    """The mean cosine between two replicas' changes. It is measured only for ``needs_agreement``."""


@dataclass(frozen=True)
class OuterOptimizer:
    """Applies the mean change as it is. A subclass keeps no state but the velocity that it is handed."""

    name: ClassVar[str] = "average"
    needs_agreement: ClassVar[bool] = False
    rate: float = 1.0
    momentum: float = 0.0

    @classmethod
    def default(cls, period: int, is_like_adam: bool) -> Self:
        """Return the default for this period, and for an inner optimizer that does or does not normalise its steps."""
        return cls()

    def state(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    def step(self, change: Change, velocity: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the anchor's step and the new velocity. ``velocity`` is None at first, and may be overwritten."""
        return change.mean, None

    def __str__(self) -> str:
        is_plain = self.name == OuterOptimizer.name
        return "averaged" if is_plain else f"{self.name} with rate {self.rate:.3g} and momentum {self.momentum:g}"
