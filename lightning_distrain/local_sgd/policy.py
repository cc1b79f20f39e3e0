"""``SyncPolicy``: the base class of the ways to exchange weight changes under local steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.norms import sums_are_finite
from lightning_distrain.config import DistributedConfig
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.local_sgd.anchors import Anchors
from lightning_distrain.log import log


class PolicyContext(NamedTuple):
    """What the policies of all optimizers share."""

    config: DistributedConfig
    anchors: Anchors
    reducer: Reducer
    buffers: Callable[[], dict[str, Tensor]]


class SyncPolicy:
    """Decides when the workers exchange the weight changes of one optimizer, and how they are merged.

    Only ``after_step`` is required, which calls ``end_exchange`` after each exchange unless its own messages do that
    work. The other methods suit a policy that has no state but its count of steps.
    """

    def __init__(self, group: GradientGroup, averager: Averager, context: PolicyContext) -> None:
        self.group, self.averager = group, averager
        self.steps = 0
        """The local steps that count towards the period."""
        self._anchors, self._reducer, self._signals = context.anchors, context.reducer, context.reducer.signals
        self.period, self._overlap = context.config.sync_frequency or 1, context.config.local_steps.overlap

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The group's parameters that take local steps."""
        return {name: parameter for name, parameter in self.group.parameters.items() if name in self._anchors}

    def after_step(self, applied: bool) -> None:
        """Count a step of the optimizer, and exchange if that is due. ``applied`` is False for a skipped step."""
        raise NotImplementedError

    def settle(self) -> None:
        """Wait until no transfer is under way. Every worker must call it."""

    def hand_back(self) -> None:
        """Put every change that is unsent or unmerged back in this worker's weights."""

    def forget(self, names: set[str]) -> None:
        """Drop the state of parameters that the user has replaced."""

    def note_replaced_weights(self) -> None:
        """Start afresh from the weights that the user has put in this worker's model."""
        self._anchors.drop(self.group.parameters)

    def outer_state(self) -> dict[str, Any]:
        """After ``settle``, return the state that is the same on all workers. Every worker must call it."""
        return {"steps": self.steps, "velocities": {}}

    def own_state(self) -> dict[str, Any]:
        """Return the state that differs between workers."""
        return {}

    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Load both states. ``own`` is None if they are from other workers or settings."""
        self.steps = outer["steps"]

    def restore_together(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Restore the state when every worker does so at once, which allows collectives."""
        self.restore(outer, own)

    def restore_as_joiner(self, outer: dict[str, Any], own: dict[str, Any]) -> None:
        """Restore the state of another worker, without counting its steps twice."""
        self.restore(outer, own)

    def end_exchange(self) -> None:
        """Record that the batches so far have reached all workers, and pass on requests such as that to stop."""
        self._reducer.on_shared(comm := self.averager.comm)
        self._signals.agree(*comm.wide.all_gather_object("the requests", sorted(self._signals.pending)))

    def _changes(self, parameters: dict[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
        """Return the weight changes and whether they are finite. If not, reset the weights, to protect the others."""
        changes = {name: self._anchors.change(name, parameter) for name, parameter in parameters.items()}
        if sums_are_finite(changes.values()):
            return changes, True
        log.warning(
            f"The weights of worker {self.averager.comm.rank} are not finite after {self.steps} local step(s). "
            "It goes back to the averaged ones, and its steps since then are lost."
        )
        for name, parameter in parameters.items():
            parameter.data.copy_(self._anchors[name])
            changes[name].zero_()
        return changes, False
