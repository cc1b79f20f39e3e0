"""What the two ways of exchanging an optimizer's weight changes share."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.norms import sums_are_finite
from lightning_distrain.config import DistributedConfig
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.local_sgd.anchors import Anchors
from lightning_distrain.log import log


class SyncPolicy(ABC):
    def __init__(self, group: GradientGroup, averager: Averager, anchors: Anchors, config: DistributedConfig) -> None:
        self.group, self.averager = group, averager
        self.steps = 0
        """The local steps that count towards the period."""
        self._anchors = anchors
        self._period, self._overlap = config.sync_frequency or 1, config.local_steps.overlap

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that take local steps."""
        return {name: parameter for name, parameter in self.group.parameters.items() if name in self._anchors}

    @abstractmethod
    def after_step(self, applied: bool) -> None: ...

    @abstractmethod
    def settle(self) -> None:
        """Leaves nothing in flight. Every worker must call it."""

    @abstractmethod
    def note_replaced_weights(self) -> None:
        """The user has put other weights in this worker's model."""

    @abstractmethod
    def outer_state(self) -> dict[str, Any]:
        """After ``settle``: what is the same on all workers. Every worker must call it."""

    @abstractmethod
    def own_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """``own`` None: the checkpoint is from other workers or settings, and all start from its agreed weights."""

    def restore_together(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """``restore``, where every worker does."""
        self.restore(outer, own)

    def _changes(self, parameters: dict[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
        """And whether they are of use. One worker whose weights have overflowed must not ruin the others'."""
        changes = {name: self._anchors.change(name, parameter) for name, parameter in parameters.items()}
        if sums_are_finite(changes.values()):
            return changes, True
        log.warning(
            f"The weights of worker {self.averager.comm.rank} are not finite after {self.steps} local step(s). "
            "It goes back to the agreed ones, and its steps since then are lost."
        )
        for name, parameter in parameters.items():
            parameter.data.copy_(self._anchors[name])
            changes[name].zero_()
        return changes, False
