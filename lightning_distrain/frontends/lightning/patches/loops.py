"""Subclasses of the Trainer's two training loops. They call the parts of a ``Fit`` where Lightning has no hook."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning_distrain.frontends.lightning.patches.fit import Fit
from lightning_distrain.frontends.lightning.patches.names import ignoring
from lightning_distrain.rng import random_state

if TYPE_CHECKING:
    _Lightnings = Any
else:
    _Lightnings = object  # The base is the loop's own class, which is from either of Lightning's two packages.


def extend_loops(trainer: Any, undo: ExitStack) -> None:
    """Make the Trainer's training loops instances of our subclasses, until ``undo`` closes."""
    for loop, ours in ((trainer.fit_loop, FitLoop), (trainer.fit_loop.epoch_loop, EpochLoop)):
        undo.callback(setattr, loop, "__class__", base := type(loop))
        # Methods that the user has set on the instance would hide ours, so they become what `super()` finds.
        users = {name: vars(loop).pop(name) for name in vars(ours).keys() & vars(loop).keys()}
        undo.callback(vars(loop).update, users)
        parent = type(base.__name__, (base,), {name: staticmethod(each) for name, each in users.items()})
        loop.__class__ = type(base.__name__, (ours, parent), {})


class _Loop(_Lightnings):
    @property
    def _fit(self) -> Fit:
        fit: Fit = self.trainer.strategy._fit
        return fit


class FitLoop(_Loop):
    """The loop over epochs."""

    def run(self) -> None:
        """Skip the fit on a joiner, if the job has already gone on to a later one."""
        if self._fit.rejoin is None or not self._fit.rejoin.is_past:
            super().run()

    def setup_data(self) -> None:
        """Split the loaders without padding, and give them lengths on which all workers agree."""
        self._fit.feed.set_up(super().setup_data)

    def _load_combined_loader_states(self) -> None:
        """Do nothing, as Lightning would give every worker the state of worker 0's loader."""

    def reset(self) -> None:
        """Resume from the recorded point, and not from the one that Lightning infers."""
        self._fit.point.reset_fit(super().reset)

    def on_run_start(self) -> None:
        """Start the engine before ``on_train_start``, so that its summary comes before the progress bar."""
        self._fit.before_training()
        super().on_run_start()
        self._fit.stopping.agree_on_should_stop("start")

    def on_advance_start(self) -> None:
        """Agree on ``should_stop`` after the hooks, as one worker's hook alone may have set it."""
        super().on_advance_start()
        self._fit.stopping.agree_on_should_stop("epoch_start")

    def on_advance_end(self) -> None:
        """Reduce the epoch's logged values before any hook reads them, as not all workers' hooks may do so."""
        fit = self._fit
        fit.engine.observer.pause()
        fit.feed.end_epoch()
        fit.logged.settle()
        fit.point.end_epoch(super().on_advance_end)
        fit.stopping.agree_on_should_stop("epoch_end")

    def on_run_end(self) -> None:
        """End with the averaged weights and a barrier, as a worker may still need the store that worker 0 serves."""
        self._fit.leave_together(super().on_run_end)

    def on_save_checkpoint(self) -> Any:
        """Keep the random state, as a loader that is asked for its state may draw a seed."""
        with random_state.preserved():
            return super().on_save_checkpoint()


class EpochLoop(_Loop):
    """The loop over an epoch's batches."""

    def reset(self) -> None:
        """Keep the counters of a resumed epoch. Lightning's warning that it cannot resume one does not apply."""
        if not self._fit.point.is_resuming:
            with ignoring("You're resuming from a checkpoint that ended before the epoch"):
                super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        """Feed the loop from an ``Epoch``. On a resume, first run what followed the point of the checkpoint."""
        epoch = self._fit.feed.start_epoch(data_fetcher)
        super().on_run_start(data_fetcher)
        self._fit.point.finish_loaded_batch(data_fetcher, epoch.has_gone_back)

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing. A request to stop travels with the gradients, which saves a collective in each step."""

    def advance(self, data_fetcher: Any) -> None:
        """Record that a batch is under way, for a checkpoint that is saved in it."""
        self._fit.point.advance(super().advance, data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        """Agree on stopping before and after the validation, which Lightning runs here."""
        fit = self._fit
        fit.engine.data.weights.note_step_end()
        fit.stopping.agree_on_should_stop("batch_end")
        super().on_advance_end(data_fetcher)
        fit.point.end_batch()
        fit.stopping.agree_on_should_stop("validation_end")
        if fit.stopping.is_due():
            fit.stopping.stop()

    def _get_monitor_value(self, key: str) -> float | None:
        """Return the workers' mean of the monitored value, so that ``ReduceLROnPlateau`` acts alike on all of them."""
        own, label = super()._get_monitor_value(key), f"the scheduler's reading of {key!r}"
        values = self._fit.engine.comm.all_gather_object(label, None if own is None else float(own))
        known = [value for value in values if value is not None]
        if len(set(known)) <= 1:
            return known[0] if known else None
        return float(sum(known) / len(known))
