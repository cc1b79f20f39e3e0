"""``SyncPolicy``: the base class of the ways to exchange weight changes under local steps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.consistency import average_differing
from lightning_distrain.averaging.norms import each_norm, sums_are_finite
from lightning_distrain.config import DistributedConfig
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.residuals import on_cpu
from lightning_distrain.local_sgd.anchors import Anchors
from lightning_distrain.local_sgd.outer.rule import Rule, rule_for
from lightning_distrain.log import log


class PolicyContext(NamedTuple):
    """What the policies of all optimizers share."""

    config: DistributedConfig
    anchors: Anchors
    reducer: Reducer
    buffers: Callable[[], dict[str, Tensor]]
    embeddings: Callable[[], set[str]]


class SyncPolicy:
    """Decides when the workers exchange the weight changes of one optimizer, and how they are merged.

    Only ``after_step`` is required. At an exchange it sends ``changes()``, calls ``anchors.move`` with each tensor's
    step, and then ``end_exchange``. The other methods suit a policy that has no state but the anchors and its count of
    steps. Any other state goes into ``outer_state`` or ``own_state``, and comes back in ``restore``.
    """

    reads: ClassVar[tuple[str, ...]] = ()
    """Which of ``POLICY_SETTINGS`` in ``config/local_steps.py`` the policy acts on. The others are refused."""

    def __init__(self, group: GradientGroup, averager: Averager, context: PolicyContext) -> None:
        self.group, self.averager, self._config = group, averager, context.config
        self.rule = self._rule_from(None)
        self.steps = 0
        """The local steps that count towards the period."""
        self.anchors, self._reducer, self._signals = context.anchors, context.reducer, context.reducer.signals
        self._buffers, self._embeddings = context.buffers, context.embeddings
        self.period, self._overlap = context.config.sync_frequency or 1, context.config.local_steps.overlap

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The group's parameters that take local steps."""
        return {name: parameter for name, parameter in self.group.parameters.items() if name in self.anchors}

    @property
    def saved_rule(self) -> dict[str, Any] | None:
        """The state of the rule if it came from a checkpoint and is not the one that the config gives."""
        return None if self.rule == self._rule_from(None) else self.rule.state()

    def restore_rule(self, saved: dict[str, Any] | None) -> None:
        self.rule = self._rule_from(saved)

    def after_step(self, applied: bool) -> None:
        """Count a step of the optimizer, and exchange if that is due. ``applied`` is False for a skipped step."""
        raise NotImplementedError

    def settle(self) -> None:
        """Wait until no transfer is under way. Every worker must call it."""

    def finish_collectives(self) -> None:
        """Wait for the transfers that need all workers, so that the members or the state may change."""
        self.settle()

    def mean_weights(self) -> dict[str, Tensor]:
        """Return the workers' mean of those weights that need no uncompressed all-reduce. Every worker must call it."""
        return {}

    def hand_back(self) -> None:
        """Put every change that is unsent or unmerged back in this worker's weights."""

    def forget(self, names: set[str]) -> None:
        """Drop the state of parameters that the user has replaced."""

    def note_edited(self, names: set[str]) -> None:
        """Handle the user's edits to the named tensors, made while the averaged weights were swapped in."""
        if not names.isdisjoint(self.parameters):
            self.note_replaced_weights()

    def note_replaced_weights(self) -> None:
        """Start afresh from the weights that the user has put in this worker's model."""
        self.anchors.drop(self.group.parameters)

    def outer_state(self) -> dict[str, Any]:
        """After ``settle``, return the state that is the same on all workers. Every worker must call it."""
        anchors = on_cpu({name: self.anchors[name] for name in self.parameters})
        return {"steps": self.steps, "anchors": anchors, "velocities": {}}

    def own_state(self) -> dict[str, Any]:
        """Return the state that differs between workers."""
        return {}

    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Load both states. ``own`` is None if they are from other workers or settings."""
        self.steps = outer["steps"]
        if own is not None:
            self.anchors.update(self.group.placed(outer["anchors"]))

    def restore_together(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Restore the state when every worker does so at once, which allows collectives."""
        self.restore(outer, own)

    def restore_as_joiner(self, outer: dict[str, Any], own: dict[str, Any]) -> None:
        """Restore the state of another worker, without counting its steps twice."""
        self.restore(outer, own)

    def end_exchange(self) -> None:
        """Average the buffers, record that all workers have the batches so far, and pass on requests to stop."""
        self.average_buffers()
        self._reducer.on_shared(comm := self.averager.comm)
        self._signals.agree(*comm.wide.all_gather_object("the requests", sorted(self._signals.pending)))

    def average_buffers(self) -> None:
        if buffers := self._buffers():
            average_differing(self.averager.comm, "the averaging of buffers", buffers)

    def changes(self, parameters: dict[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
        """Return the weight changes and whether they are finite. If not, reset the weights, to protect the others."""
        changes = {name: self.anchors.change(name, parameter) for name, parameter in parameters.items()}
        if self._are_finite(list(changes.values())):
            return changes, True
        log.warning(
            f"The weights of worker {self.averager.comm.rank} are not finite after {self.steps} local step(s). "
            "It goes back to the averaged ones, and its steps since then are lost."
        )
        for name, parameter in parameters.items():
            parameter.data.copy_(self.anchors[name])
            changes[name].zero_()
        return changes, False

    def _are_finite(self, tensors: list[Tensor]) -> bool:
        if all(each.is_cpu for each in tensors):
            return sums_are_finite(tensors)
        return bool(self.averager.comm.to_host(each_norm(tensors)).isfinite().all())

    def _rule_from(self, saved: dict[str, Any] | None) -> Rule:
        assert self.group.optimizer is not None
        return rule_for(self._config, self.group.optimizer, saved)
