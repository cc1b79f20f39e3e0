"""Recovery in a hand-written loop, which has no hooks: it happens where the loop next asks for a batch, or without a
loader of ours, runs the model."""

import signal
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_distrain.cluster.launcher import STOPPED_STATUS
from lightning_distrain.errors import CheckpointError
from lightning_distrain.log import log
from lightning_distrain.training import files, state, worker_state
from lightning_distrain.training.compiled_keys import with_keys_of
from lightning_distrain.training.recovery import clone
from lightning_distrain.training.recovery.keeper import ADMIT, Keeper
from lightning_distrain.training.recovery.libraries import schedulers_of
from lightning_distrain.training.recovery.newest import newest_checkpoint
from lightning_distrain.training.recovery.replay import Replay

if TYPE_CHECKING:
    from lightning_distrain.training.replica import Replica
    from lightning_distrain.training.worker_loader import WorkerLoader

_KEY = "distrain_loop"
_PREFIX = "recovery-step="
_KEPT_FILES = 2
_NEAR_STEPS = 200


class LoopKeeper:
    def __init__(self, replica: "Replica", keeper: Keeper) -> None:
        self.replay = Replay()
        self.wants_checkpoint = False
        self.has_just_stepped = True
        self.running: dict[int, WorkerLoader] = {}
        """The loaders that are in a pass that may be training."""
        self._replica, self._keeper, self._job, self._journal = replica, keeper, keeper.job, keeper.job.journal
        self._loaders: weakref.WeakValueDictionary[int, WorkerLoader] = weakref.WeakValueDictionary()
        self._has_begun = False
        self._known_steps = 0
        self._goal: dict[str, Any] | None = None

    @property
    def steps(self) -> int:
        return self._journal.steps

    def note_checkpoint(self) -> None:
        """The script knows how to load its own checkpoint, but we do not. So ours follows it."""
        self.wants_checkpoint = self._job.recovery.folder is not None

    def note_loaded(self, saved: dict[str, Any]) -> None:
        """A script that resumes by itself starts its loop further on."""
        self._journal.steps = max(self._journal.steps, saved.get("step_calls", 0))

    def register(self, loader: "WorkerLoader") -> int:
        self._journal.loaders += 1
        self._loaders[self._journal.loaders] = loader
        return self._journal.loaders

    def note_step(self) -> None:
        self._journal.steps += 1
        self.has_just_stepped = True

    def noting_end(self, number: int, batches: Generator[Any, None, None]) -> Iterator[Any]:
        journal, draws = self._journal, 0
        first_step = last_step = journal.steps
        try:
            with closing(batches):
                for batch in batches:
                    yield batch
                    last_step, draws = journal.steps, 0 if journal.steps != last_step else draws + 1
        finally:
            if journal.steps > first_step and self._job.connected:
                journal.record_pass(number, draws if journal.steps == last_step else 0)

    @property
    def is_meeting_due(self) -> bool:
        return self._job.ending is not None or self.wants_checkpoint or ADMIT in self._replica.reducer.agreed

    def listen(self) -> None:
        self._keeper.listen()

    def begin(self) -> None:
        """At the first batch, when the script has set everything up."""
        if self._has_begun:
            return
        self._has_begun, job = True, self._job
        self._keeper.describe_job()
        if threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM):
            signal.signal(signal.SIGTERM, self._note_signal)
        if (folder := job.take_resume_folder()) and (path := newest_checkpoint(self._replica.courier, folder, _KEY)):
            saved = files.load(path)
            state.check_format(saved[_KEY])
            if saved[_KEY]["steps"] > self._journal.steps:
                if self._replica.courier.rank == 0:
                    log.info(f"Resuming from {path}")
                self._goal = saved
                self._journal.load(saved[_KEY]["journal"])
                job.set_replaying(True)
                # Should the loop save them without asking, then not the untrained ones.
                for module, weights in zip(self._replica.modules, saved["modules"], strict=False):
                    module.load_state_dict(with_keys_of(module, weights))

    def before_forward(self) -> None:
        self.begin()
        if self.has_just_stepped and not self.running:
            if self._job.replays:
                self._catch_up()
                self._wake_if_due()
            elif self._replica.servers is None:
                self.between_steps()
                self.admit()
            elif self._job.ending is not None or self.wants_checkpoint:
                self.meet(has_batch=False)
        self.has_just_stepped = False

    def between_steps(self) -> None:
        """Every worker comes here at the same step."""
        self._keeper.listen()
        if self._keeper.must_stop():
            path = self._save()
            if self._job.ending is not None:
                raise self._keeper.failure(path)
            if self._replica.courier.rank == 0:
                log.warning(f"Stopped by SIGTERM. The checkpoint is {path}")
            raise SystemExit(STOPPED_STATUS)
        if self.wants_checkpoint and self.has_just_stepped:
            self._save()

    def admit(self) -> None:
        if ADMIT in self._replica.reducer.agreed and all(loader.has_room() for loader in self.running.values()):
            self._keeper.admit(self._capture)

    def meet(self, has_batch: bool) -> bool:
        """Asynchronous workers have no step in common, so they wait for each other. Returns whether any has a batch."""
        replica, reducer = self._replica, self._replica.reducer
        replica.show_agreed_weights()
        heard = {number: loader.announcements_heard() for number, loader in self.running.items()}
        own = {
            "requests": sorted(reducer.requests),
            "steps": self._journal.steps,
            "has_batch": has_batch,
            "heard": heard,
        }
        reports = replica.courier.share("the meeting of the asynchronous workers", own)
        reducer.agree_on_requests(reports)
        self._journal.steps, self.has_just_stepped = max(report["steps"] for report in reports), True
        for number, loader in self.running.items():
            loader.note_meeting(max(report["heard"].get(number, 0) for report in reports))
        self.between_steps()
        if goes_on := any(report["has_batch"] for report in reports):
            self.admit()
        return goes_on

    def replay_pass(self, number: int, most_draws: int) -> Iterator[None]:
        """Yields for each batch that the others had. It ends with the pass, or when this worker has caught up."""
        journal, first_step = self._journal, self._journal.steps
        last_step, draws = first_step, 0
        while self._job.replays and draws < most_draws:
            self._catch_up()
            end = journal.end_of_pass(number, first_step)
            if end is not None and (journal.steps, draws) >= end:
                return
            if end is None and self._wake_if_due():
                return
            yield
            last_step, draws = journal.steps, 0 if journal.steps != last_step else draws + 1

    def _catch_up(self) -> None:
        """The others wait only for the last few steps."""
        job, steps = self._job, self._journal.steps
        if self._goal is not None or steps < self._known_steps:
            return
        self._known_steps = job.fetch_journal()
        if self._known_steps - steps < _NEAR_STEPS:
            self._goal = self._keeper.enter()
            self._journal.load(self._goal[_KEY]["journal"])

    def _wake_if_due(self) -> bool:
        replica, goal = self._replica, self._goal
        if goal is None or self._journal.steps < goal[_KEY]["steps"]:
            return False
        self._goal, self.replay = None, Replay()
        self._job.set_replaying(False)
        self._journal.forget_loaded()
        self._journal.steps = goal[_KEY]["steps"]
        parts: dict[str, list[Any]] = {"modules": replica.modules, "optimizers": list(replica.updates)}
        for kind, owners in parts.items():
            if len(goal[kind]) != len(owners):
                raise CheckpointError(
                    f"The saved state has {len(goal[kind])} {kind}, but the script has {len(owners)}."
                )
            for owner, saved in zip(owners, goal[kind], strict=True):
                owner.zero_grad()
                owner.load_state_dict(with_keys_of(owner, saved) if kind == "modules" else saved)
        for name, scheduler in schedulers_of(list(replica.updates)).items():
            if name in goal["schedulers"]:
                scheduler.load_state_dict(goal["schedulers"][name])
        if replica.scaler is not None and goal["scaler"]:
            replica.scaler.load_state_dict(goal["scaler"])
        for number, saved in goal[_KEY]["loaders"].items():
            self._loaders[number].load_state_dict(saved)
        if "replica" in goal:
            clone.restore(replica, goal["replica"])
            self.wants_checkpoint = goal["wants_checkpoint"]
        else:
            replica.refresh()
            worker_state.restore_random(goal[state.KEY], replica)
        return True

    def _capture(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._replica.updates]
        places = {number: loader.place() for number, loader in self.running.items()}
        return self._state(optimizers, places) | {"wants_checkpoint": self.wants_checkpoint}

    def _state(self, optimizers: list[dict[str, Any]], loaders: dict[int, Any]) -> dict[str, Any]:
        replica, journal = self._replica, self._journal
        place = {"steps": journal.steps, "journal": journal.text(), "loaders": loaders}
        return {
            _KEY: {"format_version": state.FORMAT_VERSION} | place,
            "modules": [module.state_dict() for module in replica.modules],
            "optimizers": optimizers,
            "schedulers": {name: each.state_dict() for name, each in schedulers_of(list(replica.updates)).items()},
            "scaler": None if replica.scaler is None else replica.scaler.state_dict(),
        }

    def _save(self) -> Path:
        replica, courier = self._replica, self._replica.courier
        path = (self._job.recovery.folder or Path.cwd()) / f"{_PREFIX}{self._journal.steps}.ckpt"

        def write(checkpoint: dict[str, Any]) -> None:
            files.replace_file(checkpoint, path, courier)
            steps = {each: each.stem.removeprefix(_PREFIX) for each in path.parent.glob(f"{_PREFIX}*.ckpt")}
            ours = sorted((each for each in steps if steps[each].isdecimal()), key=lambda each: int(steps[each]))
            for older in ours[:-_KEPT_FILES] if self._job.recovery.folder and self._job.view.has_quorum else ():
                older.unlink(missing_ok=True)

        def save() -> None:
            optimizers = [replica.states.with_ours(each, each.state_dict()) for each in replica.updates]
            loaders = {number: loader.state_dict() for number, loader in self.running.items()}
            workers = {state.KEY: worker_state.save(replica)}
            checkpoint = replica.states.joined(self._state(optimizers, loaders) | workers)
            files.write_on_first(path, lambda: write(checkpoint), courier, not courier.rank)

        self._job.persist(save)
        self.wants_checkpoint = False
        return path

    def _note_signal(self, *_: object) -> None:
        """A signal to the whole process group comes twice, because the launcher passes it on too."""
        self._keeper.note_signal()
