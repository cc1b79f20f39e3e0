"""Ends a validation early after SIGTERM, so that the checkpoint is written within a step."""

from typing import Any

from lightning_distrain.comm.signals import STOP
from lightning_distrain.engine.engine import Engine
from lightning_distrain.recovery.stop_flag import StopFlag


class ValidationStop:
    """Cuts a validation short on all workers, and ends it as a sanity check. A resume repeats it.

    Its hooks run, so callbacks put back the weights that they swapped, but nothing is logged or chosen by its results.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self.is_cut_short = False
        self._trainer, self._engine = trainer, engine
        self.flag = StopFlag(engine.comm.job, engine.data.keys.prefix)

    def is_wanted(self) -> bool:
        """Return whether a stop was requested, so that this worker should call ``meet`` before its next batch."""
        return self._engine.signals.is_known(STOP) or self.flag.is_raised()

    def meet(self, is_done: bool) -> None:
        """Wait for the others, and decide with them whether to stop. With ``is_done``, wait until they are done too."""
        comm, signals, recovery = self._engine.comm, self._engine.signals, self._engine.recovery
        while not self.is_cut_short:
            comm.idle_until_all_are()
            done, requested = zip(
                *comm.all_gather_object("the end of a validation", (is_done, self._engine.signals.is_known(STOP))),
                strict=True,
            )
            if any(requested) and not self._trainer.sanity_checking:
                signals.agree([STOP])
                if recovery is None or recovery.must_stop():
                    self.is_cut_short = self._trainer.sanity_checking = True
            if all(done) or not is_done:
                return

    def give_up(self, shares: list[int]) -> None:
        """Cut the validation short and end the job, because these shares cannot be evaluated."""
        assert self._engine.recovery is not None
        self._engine.recovery.give_up(shares)
        self.is_cut_short = self._trainer.sanity_checking = True
