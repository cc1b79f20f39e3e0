"""Stops a Trainer on all workers at the same step: after a signal, or when one of them sets ``should_stop``."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from lightning_distrain.comm.signals import FINISH, REQUEUE, STOP
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.log import log
from lightning_distrain.membership.process import SIGNALS_FOR_ALL, STOPPED_STATUS, handle_unless_taken

_PATIENCE_SECONDS = 5.0


class Stopping:
    """Turns the Trainer's reasons to stop into ``Signals``, and acts on those that all workers have heard.

    A validation is cut short, and ends as a sanity check: its hooks run, so callbacks put back the weights that they
    swapped, but nothing is logged or chosen by its results. A resume repeats it.
    """

    def __init__(self, trainer: Any, engine: Engine, folder: Callable[[], str], undo: ExitStack) -> None:
        """``folder()`` is where the checkpoint of a stop goes."""
        self.is_validation_cut_short = self.has_stopped_together = False
        self._trainer, self._engine, self._signals, self._folder = trainer, engine, engine.signals, folder
        self._name, self._undo, self._all_should_stop = engine.data.keys.new("fit"), undo, False
        connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        # Lightning's handlers run collectives, which the other workers may not be in.
        patch(undo, connector, "_sigterm_notifier_fn", lambda *_: self._note_signal())
        patch(undo, connector, "_slurm_sigusr_handler_fn", lambda *_: self._note_requeue())

    def handle_sigusr1(self) -> None:
        """Stop on SIGUSR1 or ``distrain stop``. Call it after Lightning has installed its handler under SLURM."""
        stop = partial(self._note_signal, is_for_all=True)
        for number in SIGNALS_FOR_ALL:
            self._undo.callback(handle_unless_taken(number, stop))
        self._engine.comm.job.status.stop = stop
        self._undo.callback(setattr, self._engine.comm.job.status, "stop", None)

    def agree_on_should_stop(self, point: str) -> None:
        """Keep ``should_stop`` if all workers set it. Otherwise clear it, and send it with the next exchange."""
        trainer, job = self._trainer, self._engine.comm.job
        if self._signals.take(FINISH):
            trainer.should_stop = True
        elif trainer.should_stop and not self._all_should_stop:
            store_key = f"{self._name}/{trainer.current_epoch}/{trainer.fit_loop.total_batch_idx}/{point}"
            patience = min(_PATIENCE_SECONDS, self._engine.config.timeouts.collective / 4)
            trainer.should_stop = job.is_detached or job.all_come(store_key, patience)
            if not trainer.should_stop:
                self._signals.request(FINISH)
        self._all_should_stop = trainer.should_stop

    def is_due(self) -> bool:
        """Return whether the whole job must stop now. Every worker must call it at the same point."""
        return STOP in self._signals.agreed and (self._engine.recovery is None or self._engine.recovery.must_stop())

    def stop(self) -> NoReturn:
        """Write a checkpoint and end the fit. Every worker must call it."""
        trainer, comm, recovery = self._trainer, self._engine.comm, self._engine.recovery
        trainer.save_checkpoint(path := os.path.join(self._folder(), "interrupted.ckpt"), weights_only=False)
        if any(comm.all_gather_object("the agreement to stop", self._signals.is_known(REQUEUE))):
            self._requeue(trainer._accelerator_connector.cluster_environment.requeue_signal, None)
            # srun may end all tasks when one exits, and it is worker 0 that asks for the requeueing.
            comm.barrier("the requeueing of the job")
        self.has_stopped_together = True
        if recovery is not None and recovery.job.ending is not None:
            raise recovery.failure(path, self._folder())
        if trainer.is_global_zero:
            cause = comm.job.status.cause_of_stop
            log.warning(f"Stopped by {cause} after step {trainer.global_step}. To resume, use the checkpoint {path}")
        trainer._signal_connector.received_sigterm = True
        raise module_beside(trainer, "utilities.exceptions").SIGTERMException(STOPPED_STATUS)

    def before_validation_batch(self) -> None:
        if not self._trainer.sanity_checking and self._signals.is_stop_requested():
            self.meet_in_validation(is_done=False)

    def meet_in_validation(self, is_done: bool) -> None:
        """Wait for the others, and decide with them whether to stop. With ``is_done``, wait until they are done too."""
        comm = self._engine.comm
        while not self.is_validation_cut_short:
            comm.idle_until_all_are()
            reports = comm.all_gather_object("the end of a validation", (is_done, self._signals.is_known(STOP)))
            if any(is_requested for _, is_requested in reports) and not self._trainer.sanity_checking:
                self._signals.agree([STOP])
                if self.is_due():
                    self.is_validation_cut_short = self._trainer.sanity_checking = True
            if all(done for done, _ in reports) or not is_done:
                return

    def give_up_validation(self, shares: list[int]) -> None:
        """Cut the validation short and end the job, because these shares cannot be evaluated."""
        assert self._engine.recovery is not None
        self._engine.recovery.give_up(shares)
        self.is_validation_cut_short = self._trainer.sanity_checking = True

    def _note_requeue(self) -> None:
        self._signals.request(REQUEUE)
        self._note_signal(is_for_all=True)

    def _note_signal(self, is_for_all: bool = False) -> None:
        if self._engine.recovery is None:
            self._signals.request_stop()
        else:
            self._engine.recovery.note_signal(is_for_all)
