"""Ends a validation early after SIGTERM, so that the checkpoint is written within a step."""

from typing import Any

from lightning_distrain.engine.engine import Replica
from lightning_distrain.recovery.manager import STOP
from lightning_distrain.recovery.stop_flag import StopFlag


class ValidationStop:
    """A validation that is cut short ends as a sanity check does. Its hooks run, so callbacks put back the weights that
    they have swapped, but nothing is logged or chosen by its results. A resume repeats it.
    """

    def __init__(self, trainer: Any, replica: Replica) -> None:
        self.is_cut_short = False
        self._trainer, self._replica = trainer, replica
        self.flag = StopFlag(replica.comm.job, replica.name)

    def is_wanted(self) -> bool:
        """Whether this worker should meet the others before its next batch."""
        return self._is_requested or self.flag.is_raised()

    def meet(self, is_done: bool) -> None:
        """Wait for the others, and decide with them whether to stop. With ``is_done``, wait until they are done too."""
        comm, reducer, recovery = self._replica.comm, self._replica.reducer, self._replica.recovery
        while not self.is_cut_short:
            comm.idle_until_all_are()
            done, requested = zip(
                *comm.all_gather_object("the end of a validation", (is_done, self._is_requested)), strict=True
            )
            if any(requested) and not self._trainer.sanity_checking:
                reducer.agree_on_requests([{"requests": [STOP]}])
                if recovery is None or recovery.must_stop():
                    self.is_cut_short = self._trainer.sanity_checking = True
            if all(done) or not is_done:
                return

    def give_up(self, shares: list[int]) -> None:
        """Cut the validation short and end the job, because these shares cannot be evaluated."""
        assert self._replica.recovery is not None
        self._replica.recovery.give_up(shares)
        self.is_cut_short = self._trainer.sanity_checking = True

    @property
    def _is_requested(self) -> bool:
        reducer = self._replica.reducer
        return STOP in reducer.requests or STOP in reducer.agreed
