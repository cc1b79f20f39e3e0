"""Holds an optimizer's step back until the batches of lost workers have been trained on too.

The step then has the same samples as without the loss, so the run keeps its number of steps and its schedule.
"""

from torch.optim import LBFGS

from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.errors import ReplicaError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.log import log
from lightning_distrain.recovery.bookkeeping import Bookkeeping
from lightning_distrain.replica.replica import Replica

_MORE_BATCHES = (
    "The loader now also yields a lost worker's batches, and optimizer.step() waits for them. "
    "Counters that are not in the state for restore count batches, not steps."
)
_COUNTS_BATCHES = (
    "This loop counts its batches itself, so each of a lost worker's batches is now a step of its own. The schedule "
    'holds, but the run sees fewer samples. To keep them, loop with `while state["step"] < steps`.'
)


class Deferral:
    def __init__(self, replica: Replica) -> None:
        self.is_inside_backward = False
        """Whether the front end runs the extra batches itself before the step, so that no step is held."""
        self.is_in_users_loop = False
        self.bookkeeping = Bookkeeping(replica.optimizer_steps)
        self._replica = replica
        self._drawn: list[CatchUp] = []
        """The ``CatchUp`` of each epoch that the current step has batches from."""
        self._has_stepped = self._has_held = False
        self._warnings: set[str] = set()
        replica.reducer.update_deferral = self.mark_groups

    @property
    def can_hold(self) -> bool:
        """Whether a step can wait for extra batches. If not, as with LBFGS and its closure, each is its own step."""
        optimizers = self._replica.optimizer_steps
        if self.bookkeeping.habits["counts_batches"]:
            self._warn_once(_COUNTS_BATCHES)
            return False
        return bool(optimizers) and not any(isinstance(each, LBFGS) for each in optimizers)

    def note_draw(self, catch_up: CatchUp) -> None:
        if self._has_stepped:
            self._drawn, self._has_stepped = [], False
        if catch_up not in self._drawn:
            self._drawn.append(catch_up)
        self.mark_groups()

    def mark_groups(self) -> bool:
        """Tell the gradient groups whether their step has to wait, and return that."""
        drawn = [each for each in self._drawn if not each.is_closed]
        is_deferred = any(each.owes or each.is_flushing for each in drawn) and self.can_hold
        for group in self._replica.groups:
            group.is_deferred = is_deferred
        return is_deferred

    def before_step(self, group: GradientGroup) -> None:
        if self.is_inside_backward:
            group.is_deferred = False
        elif not group.is_averaged:
            self.mark_groups()

    def after_step(self, group: GradientGroup) -> None:
        if self.is_inside_backward:
            return
        if not self._has_stepped:
            for catch_up in self._drawn:
                catch_up.end_window(begins=group.is_deferred and not catch_up.is_closed)
        self._has_stepped, self._has_held = True, self._has_held or group.is_deferred
        if group.is_deferred and self.is_in_users_loop:
            self._warn_once(_MORE_BATCHES)
        self.bookkeeping.note_step(is_held=group.is_deferred)
        if self._has_held and any(rate is not None and rate < 0 for rate in group.rates()):
            raise ReplicaError(
                "The learning rate has become negative. After a worker is lost the loop runs more than once for each "
                "step, so keep the counter that the rate follows in the state that is given to restore.",
                on_all_workers=True,
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and self._replica.comm.rank == 0:
            log.warning(message)
        self._warnings.add(message)
