"""Recovery in a hand-written loop, which has no hooks. It acts when the loop has finished its last step's updates:
at the next request for a batch or, without a loader of ours, at the next forward pass.
"""

import signal
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from lightning_distrain.checkpoint import files, schema, worker_files
from lightning_distrain.comm.signals import ADMIT, POLL_SECONDS, STOP
from lightning_distrain.data.epoch import Epoch
from lightning_distrain.errors import CheckpointError, CommunicationError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.membership.process import STOPPED_STATUS
from lightning_distrain.recovery import heal, stop_signals
from lightning_distrain.recovery.bookkeeping import group_settings, load_group_settings
from lightning_distrain.recovery.loop_checkpoints import KEY, LoopCheckpoints
from lightning_distrain.recovery.loop_progress import Loader, LoopProgress
from lightning_distrain.recovery.loop_state import LoopState
from lightning_distrain.recovery.manager import RecoveryManager
from lightning_distrain.recovery.resumption import Resumption
from lightning_distrain.replica.optimizer_states import OptimizerStates

_MEETING_SECONDS = 5.0
_LINE_TO_ADD = 'fabric.strategy.restore({"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0})'


def restore_loop(loop: "LoopRecovery | None", entries: dict[str, Any]) -> bool:
    """Fill ``entries`` from saved state, and return whether there was any. ``loop`` is None without ``min_workers``."""
    if not isinstance(entries, dict):
        raise ConfigurationError(f"restore takes a dictionary, got {type(entries).__name__}.", on_all_workers=True)
    return loop is not None and loop.restore(entries)


class LoopRecovery:
    def __init__(self, recovery: RecoveryManager, states: OptimizerStates) -> None:
        self.progress, self.has_just_stepped = LoopProgress(), True
        self._recovery, self._job, self._replica, self._data = recovery, recovery.job, recovery.replica, recovery.data
        self._restores = 0
        self._has_begun = False
        self._loaded: dict[str, Any] | None = None
        """What ``restore`` has loaded, until the first batch."""
        self._early_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._unclaimed: dict[int, dict[str, Any]] = {}
        """The saved positions of loaders that the script sets up only inside its loop."""
        self.checkpoints = LoopCheckpoints(recovery, states, self.progress)
        self._met_in: str | None = None
        self._job.on_failure, recovery.deferral.is_in_users_loop = self.checkpoints.rescue, True
        states.on_save, states.on_load = self._note_checkpoint, self._note_loaded
        self._resumption = Resumption(self._data, self._job.runs.resume_folder)

    def restore(self, entries: dict[str, Any]) -> bool:
        replica, job = self._replica, self._job
        if job.runs.is_folder_taken and job.recovery.folder is not None and not self._restores:
            raise ConfigurationError(
                "recovery.resume_folder is for one training run, and this script has had another before. Their "
                "checkpoints would be mixed up, so give each run a command and a folder of its own.",
                on_all_workers=True,
            )
        job.runs.is_folder_taken = True
        self.progress.state = LoopState(entries, replica.modules, list(replica.optimizer_steps), self.progress.loaders)
        self.progress.state.check()
        self._recovery.saved_state.front_end = self.checkpoints.state_dict
        self._recovery.deferral.bookkeeping.state = self.progress.state
        self.checkpoints.note_base_weights()
        self._restores += 1
        job.setup_answers.is_paused = True
        self._recovery.describe_job({"calls of restore": self._restores})
        if not job.has_state:
            self._load(saved := self._recovery.enter())
            job.setup_answers.forget_loaded()
            self._recovery.heal(saved["replica"])
            self.progress.wants_checkpoint = saved[KEY]["wants_checkpoint"]
        elif (path := self._resumption.take()) is not None:
            if replica.comm.rank == 0:
                log.info(f"Resuming from {path}")
            worker_files.look_beside(path, (checkpoint := files.load(path))["optimizers"])
            self._load(checkpoint)
            replica.refresh()
        return self._loaded is not None

    def steps_to_resume(self) -> int | None:
        """Return the steps of the checkpoint that ``restore`` would load, if there is one."""
        return self._resumption.steps

    def forgo_resume(self) -> None:
        """Have ``restore`` load no checkpoint, because the script has loaded a later one."""
        self._resumption.take()

    def _note_checkpoint(self) -> dict[str, Any]:
        """Request our own checkpoint after the script's, which we cannot load, and return the step count to save."""
        self.progress.wants_checkpoint = self._job.recovery.folder is not None
        return {"step_calls": self.progress.steps}

    def _note_loaded(self, saved: dict[str, Any]) -> None:
        """Adopt the step count of a checkpoint that the script has loaded by itself."""
        self.progress.steps = max(self.progress.steps, saved.get("step_calls", 0))

    def note_step(self) -> None:
        self.progress.steps += 1
        self.has_just_stepped = True
        self.progress.trained.update(self.progress.running)
        self.checkpoints.note_pass_end(None)
        self._recovery.checkpoints.note_weights()

    @property
    def is_meeting_due(self) -> bool:
        return self._job.ending is not None or self.progress.wants_checkpoint or ADMIT in self._data.signals.agreed

    def listen(self) -> None:
        if self.progress.state is not None:
            self._recovery.listen()

    def before_pass(self, loader: Loader) -> bool:
        """Prepare for a pass that may be training. Return False if it was over when the loaded state was saved."""
        self._begin()
        if self._unclaimed and loader not in self._early_loaders:
            loader.take_number(min(self._unclaimed))
            loader.load_state_dict(self._unclaimed.pop(loader.number))
        running = [] if self._loaded is None else self._loaded[KEY].get("running", [])
        if running and loader.number not in running and loader.number in self.progress.trained:
            return False
        self._go_on_from_loaded()
        if not self.progress.running:
            self._recovery.deferral.bookkeeping.begin_pass()
        return True

    def has_batch(self, number: int, epoch: Epoch, has_more: Callable[[], bool], has_trained: bool) -> bool:
        """Return whether a synchronous pass has another batch, its own or a lost worker's. Workers may join here."""
        recovery, catch_up = self._recovery, epoch.catch_up
        assert catch_up is not None
        if not has_trained and not self.progress.is_training(number):
            return has_more()
        recovery.deferral.bookkeeping.before_batch()
        # Inside the loop's own accumulation window, `.grad` holds gradients that no saved state has.
        is_boundary = (self.has_just_stepped or not self._replica.optimizer_steps) and self.progress.is_training(number)
        if has_trained and epoch.reads_ahead and (lost := catch_up.lost_shares()):
            recovery.give_up(lost, ", because the loop reads ahead of the batch that it trains on")
            self._stop()
        if has_trained and not recovery.deferral.can_hold:
            catch_up.flush()
        if not catch_up.is_running:
            if is_boundary:
                self.between_steps()
            if has_more():
                if is_boundary:
                    self.admit()
                return True
            if has_trained and not self._replica.steps_alone:
                catch_up.flush()
        if catch_up.is_running:
            self.listen()
            catch_up.rewind_random()
            if not recovery.find_readers(catch_up):
                self._stop()
        return catch_up.is_running

    def end_pass(self, loader: Loader, has_trained: bool) -> None:
        if has_trained:
            self._recovery.deferral.bookkeeping.undo_held_step()
            self.checkpoints.note_pass_end(loader)
            self._recovery.checkpoints.note_weights()
        self.progress.running.pop(loader.number, None)

    def before_forward(self) -> None:
        self._begin()
        if self._loaded is not None and not self._loaded[KEY].get("running", self._loaded[KEY]["loaders"]):
            self._go_on_from_loaded()
        elif self.has_just_stepped and not self.progress.running and self._loaded is None:
            if not self._replica.is_asynchronous:
                self.between_steps()
                self.admit()
            elif self._job.ending is not None or self.progress.wants_checkpoint:
                self.meet(has_batch=False)
        self.has_just_stepped = False

    def between_steps(self) -> None:
        """Stop or write a checkpoint if that is due. Every worker must call it at the same step."""
        self.listen()
        if self._recovery.must_stop():
            self._stop()
        if self.progress.wants_checkpoint and self.has_just_stepped:
            self._save()

    def admit(self) -> None:
        self._recovery.admit()

    def meet(self, has_batch: bool) -> bool:
        """Wait for all asynchronous workers, then stop, save or admit if due. Return whether any has a batch."""
        replica, signals = self._replica, self._data.signals
        replica.swap_in_averaged()
        heard = {number: loader.announcements_heard() for number, loader in self.progress.running.items()}
        own = {
            "requests": sorted(signals.pending),
            "steps": self.progress.steps,
            "has_batch": has_batch,
            "heard": heard,
        }
        reports = replica.comm.all_gather_object("the meeting of the asynchronous workers", own)
        signals.agree(*(report["requests"] for report in reports))
        self.progress.steps, self.has_just_stepped = max(report["steps"] for report in reports), True
        for number, loader in self.progress.running.items():
            loader.note_meeting(max(report["heard"].get(number, 0) for report in reports))
        self.between_steps()
        if goes_on := any(report["has_batch"] for report in reports):
            self.admit()
        return goes_on

    def give_up_in_evaluation(self, shares: list[int]) -> NoReturn:
        self._recovery.give_up(shares)
        if self._replica.job_step and self._can_save():
            self._stop()
        raise CommunicationError(self._job.ending or "", on_all_workers=True)

    def heed_signal(self, store_key: str, started: float) -> None:
        """Stop before an evaluation batch if a worker has had a signal and all workers are in this evaluation."""
        job, signals = self._job, self._data.signals
        if self.progress.state is None or store_key == self._met_in or time.monotonic() - started < POLL_SECONDS:
            return
        if not self._has_begun or not signals.is_stop_requested():
            return
        self._met_in = store_key
        if job.all_come(store_key, _MEETING_SECONDS + POLL_SECONDS) and self._can_save():
            signals.agree([STOP])
            if self._recovery.must_stop():
                self._stop()

    def _can_save(self) -> bool:
        return all(
            self._replica.comm.all_gather_object(
                "the agreement to stop", self._recovery.checkpoints.has_trained_weights
            )
        )

    def _note_signal(self, number: int) -> None:
        if self._replica.is_closed:
            return
        self._recovery.note_signal(is_for_all=number != signal.SIGTERM)
        if self.progress.state is not None and not self.progress.running and not self._job.is_committing:
            self.checkpoints.save_after_pass()  # The script may never draw another batch.

    def _save(self) -> str:
        path = self.checkpoints.save()
        self.progress.wants_checkpoint = False
        return path

    def _stop(self) -> NoReturn:
        path = self._save()
        stop_signals.note_obeyed()
        if self._job.ending is not None:
            raise self._recovery.failure(path, self.checkpoints.folder)
        if self._replica.comm.rank == 0:
            log.warning(f"Stopped by {self._job.status.cause_of_stop}. The checkpoint is {path}")
        raise SystemExit(STOPPED_STATUS)

    def _begin(self) -> None:
        """Install the signal handlers and check that ``restore`` was called, once, at the first batch."""
        if self._has_begun:
            return
        self._has_begun = self._job.setup_answers.is_paused = True
        stop_signals.listen(self._note_signal)
        if self.progress.state is not None:
            self._job.status.stop = partial(self._recovery.note_signal, is_for_all=True)
            return
        if self._job.recovery.folder is not None:
            raise ConfigurationError(
                f"recovery.resume_folder needs the loop's state. Before the loop, add a line such as {_LINE_TO_ADD}",
                on_all_workers=True,
            )
        if not self._job.has_state:
            self._job.turn_away("This worker cannot join, because the script does not call restore(state).")
        if self._replica.comm.rank == 0:
            log.warning(f"Workers that are lost will not be replaced. To allow that, add a line such as {_LINE_TO_ADD}")

    def _load(self, saved: dict[str, Any]) -> None:
        replica, place = self._replica, saved[KEY]
        assert self.progress.state is not None
        schema.check_format(place)
        parts: dict[str, list[Any]] = {"modules": replica.modules, "optimizers": list(replica.optimizer_steps)}
        for kind, owners in parts.items():
            if len(saved[kind]) != len(owners):
                raise CheckpointError(
                    f"The saved state has {len(saved[kind])} {kind}, but the script has {len(owners)}."
                )
        if saved.get("entries") is None:
            epoch = next((each["epoch"] for each in place["loaders"].values()), None)
            saved["entries"] = self.progress.state.entries_of_format_1(saved.get("schedulers", {}), epoch)
        else:
            self.progress.state.check_covered(saved["entries"])
        saved["modules"] = self.checkpoints.module_states(saved)
        for kind, owners in parts.items():
            for owner, part in zip(owners, saved[kind], strict=True):
                owner.zero_grad()
                owner.load_state_dict(part)
        if replica.scaler is not None and saved["scaler"]:
            replica.scaler.load_state_dict(saved["scaler"])
        self.progress.state.load_state_dict(saved["entries"])
        known, self._early_loaders = (
            {loader.number: loader for loader in self.progress.loaders},
            weakref.WeakSet(self.progress.loaders),
        )
        for number in place["loaders"].keys() & known.keys():
            known[number].load_state_dict(place["loaders"][number])
        running = place.get("running", place["loaders"])
        self._unclaimed = {number: place["loaders"][number] for number in running if number not in known}
        self.progress.steps, self._loaded, self.progress.trained = place["steps"], saved, set(place.get("trained", ()))
        saved["groups"] = group_settings(replica.optimizer_steps)
        del saved["modules"], saved["optimizers"]

    def _go_on_from_loaded(self) -> None:
        """Reapply the loaded state before the first batch, to undo the script's changes to it since ``restore``."""
        replica, saved, self._loaded = self._replica, self._loaded, None
        if saved is None or self.progress.state is None:
            return
        self.progress.state.load_state_dict(saved["entries"])
        load_group_settings(replica.optimizer_steps, saved["groups"])
        if "replica" in saved:
            heal.restore_counts(self._data, saved["replica"])
            self._job.set_detached(False)
        else:
            self._recovery.saved_state.restore_random(saved[schema.KEY])
