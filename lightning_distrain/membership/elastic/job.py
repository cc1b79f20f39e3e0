"""A job that survives lost workers. Every collective is a transaction, which all survivors complete or all repeat."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from lightning_distrain.config import DistributedConfig, Timeouts
from lightning_distrain.config.recovery import MAX_WORKERS_WITH_RECOVERY
from lightning_distrain.errors import CommunicationError, ConfigurationError, Interrupted, Reconfigured
from lightning_distrain.log import log
from lightning_distrain.membership import nccl, process, rendezvous, routes
from lightning_distrain.membership.elastic import (
    admission,
    arrival,
    failures,
    process_groups,
    rendezvous_server,
    setup_answers,
)
from lightning_distrain.membership.elastic.admission import Wish
from lightning_distrain.membership.elastic.announcer import Announcer, roster
from lightning_distrain.membership.elastic.claims import Claims
from lightning_distrain.membership.elastic.group_pool import ElasticGroupPool
from lightning_distrain.membership.elastic.heartbeat import store_of
from lightning_distrain.membership.elastic.joining import wait_for_admission
from lightning_distrain.membership.elastic.news import describe_losses
from lightning_distrain.membership.elastic.quorum import Generation, Quorum
from lightning_distrain.membership.elastic.quorum_manager import QuorumManager
from lightning_distrain.membership.elastic.runs import Runs
from lightning_distrain.membership.elastic.shown_place import ShownPlace
from lightning_distrain.membership.elastic.stored_notes import StoredNotes
from lightning_distrain.membership.elastic.view import Member, View, why_ending
from lightning_distrain.membership.job import Job
from lightning_distrain.membership.job_store import ElasticStoreState, JobStore
from lightning_distrain.membership.layout import layout_for
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.status import Whereabouts, device_name

Result = TypeVar("Result")
_MOST_FRUITLESS_GENERATIONS = 4
_STRAY = "its replica has lost a worker"


class ElasticJob(Job):
    """A job whose membership can change. The quorum manager decides on new views in the background, but this worker
    adopts one only at the start of a collective, so ranks change at the same point of the program on all workers."""

    is_elastic, _pool_class = True, ElasticGroupPool
    groups: ElasticGroupPool
    _announcer: Announcer
    notes: StoredNotes

    def __init__(self, placement: Placement, config: DistributedConfig) -> None:
        super().__init__(placement)
        assert config.min_workers is not None
        self.min_workers, self.recovery = config.min_workers, config.recovery
        self.group_size = layout_for(config, placement).group_size
        self._may_join = config.parallelism == "data"
        self.generation: Generation | None = None
        self.settled: View | None = None
        """The view of the last collective of all workers. Under local steps, only this is the same on all."""
        self.ending: str | None = None
        """Why training cannot go on."""
        self.rebuilders: list[Callable[[], None]] = []
        """Callbacks that all workers run together in each new generation."""
        self._timeouts, self._has_left = config.timeouts, False
        self._is_supervised = process.is_supervised()
        self._supervisors_name = os.environ.get(process.SUPERVISED, "")  # Connecting removes it, and may then fail.
        self._lock = threading.RLock()
        self.is_committing = False
        self._retrying = threading.local()
        self.is_stopping = False
        self._fruitless_generations = 0
        self._last_error = ""
        self.progress = 0.0
        """The steps taken so far."""
        self.runs = Runs()
        self.on_failure: Callable[[], None] = lambda: None
        """A callback that runs once when an exception ends this worker."""
        self.claims = Claims(filter(None, [config.recovery.folder]), config.recovery.heartbeat_timeout)
        self._noted_failure: BaseException | None = None
        self._shown = ShownPlace(self.patches)

    @property
    def view(self) -> View:
        assert self.generation is not None
        return self.generation.view

    @property
    def may_write(self) -> bool:
        """Whether this worker may write files. After a pause, it waits to learn if the others went on without it."""
        if (
            self.generation is None
            or self.is_detached
            or self._has_left
            or not (self.view.has_quorum or self.is_stopping)
        ):
            return False
        return self.quorum.wait_until(self.quorum.is_informed, self._timeouts.collective)

    @property
    def is_settled(self) -> bool:
        return self.generation is not None and self.settled is self.generation.view

    @property
    def speaks_for_host(self) -> bool:
        me = self.quorum.me if self.generation is not None and self.has_state else None
        return me is None or me == next(member for member in self.view.members if member.host == me.host)

    @property
    def members(self) -> list[str] | None:
        return None if self.settled is None else self.settled.ids

    @property
    def slots(self) -> list[int] | None:
        return None if self.settled is None else [member.slot for member in self.settled.members]

    @property
    def shown(self) -> tuple[int, int]:
        """The rank and size that the script sees. A joiner sees those it was started with, to make the same data."""
        placement = self.placement if self.has_state else self.founding
        return self._shown.current or (placement.rank, placement.world_size)

    def showing(self, rank: int, size: int) -> AbstractContextManager[None]:
        return nullcontext() if (rank, size) == self.shown else self._shown.showing((rank, size))

    @property
    def replacement_patience(self) -> float:
        """How long to wait for a lost worker's replacement, where nothing can be done without it."""
        is_hopeless = self._is_supervised and not self.founding.spans_hosts and not self.recovery.restarts
        return 0.0 if is_hopeless or not self._may_join else self.recovery.replacement_timeout

    def end_training(self, cause: str) -> None:
        """Record and publish why training cannot go on, so that no more workers are replaced."""
        self.ending = self.ending or cause
        self.announce_end()

    def announce_end(self) -> None:
        """Tell the launchers that the workers are about to end, so that they are not replaced."""
        self._announcer.end()

    def claim(self, path: object) -> bool:
        latest = self.quorum.generation if self.connected else None  # This worker may not have adopted it yet.
        return latest is None or self.claims.claim(latest.view, [os.path.dirname(str(path)) or "."])

    def concede(self) -> None:
        self.claims.is_lost = True
        self.end_training("Training cannot go on here: the other side of the network is going on in the same folder.")

    def note_failure(self, error: BaseException) -> None:
        if isinstance(error, Exception) and error is not self._noted_failure:
            self._noted_failure = error
            failures.record(error, self._supervisors_name, self.founding.rank)
            self.on_failure()

    def would_admit(self, joiner: Member) -> bool:
        return bool(self._choose_joiners([joiner], self.quorum.view))

    def connect(self, backend: str, device: torch.device, timeouts: Timeouts) -> None:
        if self.connected:
            return
        self._backend, self._device = backend, device
        process.share_cores(self.founding.local_size)
        process.end_forks_with_this_process()
        process_groups.quieten()
        self.exports.add(nccl.tame_watchdog())
        if self.listener is not None:
            self._server = rendezvous_server.serve(self.listener, self.founding, timeouts.startup)
        me, store, note = arrival.arrive(self.founding, device_name(device), timeouts.startup)
        is_founder = me.id in note.view.ids
        self.runs.folder = self.recovery.folder if is_founder else None
        if not is_founder and not self._may_join:
            raise ConfigurationError("A split replica cannot join a running job. Resume the job from a checkpoint.")
        self._choose_interface(routes.current().interface(me.address))
        self.worker_id, self.setup_answers = me.id, setup_answers.SetupAnswers(store)
        size = None if self.founding.most_hosts else self.founding.world_size
        quorum = Quorum(me, note.view, size, may_divide=self._may_join)
        self.quorum = QuorumManager(quorum, store, size, self.recovery.heartbeat_timeout, self._quit)
        self.notes = StoredNotes(self.quorum, self._timeouts.collective)
        self.quorum.choose = self._choose_joiners
        self.quorum.start()
        self._announcer = Announcer(me, self.founding, note, self.status)
        self._announcer.start(store, self._is_supervised, lambda: self.progress)
        self.connected = True
        if is_founder:
            self._reconfigure()
            self.settled = self.view
            return
        self.groups.make_default(dist.HashStore(), "gloo", device, timeouts.collective, Placement())
        self.has_state = False
        self._shown.set(self.shown)
        self.set_detached(True)
        self.fetch_setup_answers()

    def retry_on_reconfigure(self, call: Callable[[], Result]) -> Result:
        if getattr(self._retrying, "is_on", False):
            return call()
        self._retrying.is_on = True
        try:
            while True:
                try:
                    return call()
                except Reconfigured:
                    continue
        finally:
            self._retrying.is_on = False

    def commit(self, subgroup: Sequence[int], run: Callable[[], Result], vote: Callable[[], object] | None) -> Result:
        """Run a collective, and raise ``Reconfigured`` unless all survivors in ``subgroup`` have its result.

        ``vote`` is a collective that follows ``run``. A worker that completes it knows that all have the result, and
        any other asks the quorum. Two workers need no vote: if both survive and one lacks the result, it exits.
        """
        with self._lock:
            if self.is_committing or self.is_detached:
                return run()
            if self._has_left or (generation := self.generation) is None:
                raise CommunicationError("The job has ended.")
            key, number, is_whole_job = ",".join(map(str, subgroup)), None, len(subgroup) == self.placement.world_size
            self.is_committing, started = True, time.monotonic()
            try:
                if generation.alarm.is_set():
                    raise Interrupted("")
                result = run()
                if len(subgroup) > 1:
                    if (number := self.quorum.note_result(generation, key)) is None:
                        raise Interrupted("")
                    if vote is not None:
                        vote()
            except Interrupted as error:
                self._last_error = str(error) or self._last_error
                results = self._next_generation(generation).view.results
                counts = [
                    results[each].get(key, 0) for rank in subgroup if (each := generation.view.ids[rank]) in results
                ]
                if vote is None and max(counts) > generation.results.get(key, 0):
                    self._quit(True, "it has missed a step that the other worker has taken")
                if number is None or min(counts) < number:
                    failures = self.failures
                    self._reconfigure()
                    self.recovery_seconds += (time.monotonic() - started) * (self.failures > failures)
                    raise Reconfigured from None
            finally:
                self.is_committing = False
            if is_whole_job:
                self.settled, self._fruitless_generations = generation.view, 0
            return result

    def guard(self, wait: Callable[[], Result]) -> Result:
        return self.commit((), wait, lambda: None)

    def lost(self, message: str, alarm: threading.Event) -> CommunicationError:
        if alarm is self.groups.persistent_alarm:
            self._quit(True, _STRAY)
        if (generation := self.generation) is not None and generation.alarm is alarm:
            self.quorum.raise_alarm(generation)
        return Interrupted(message)

    def disagree(self, ranks: Sequence[int], message: str) -> None:
        if self.placement.rank not in ranks and ranks and min(ranks) >= self.view.founders:
            log.warning(f"{message} The workers that joined later are evicted.")
            self.evict(ranks)
            raise Interrupted(message)

    def evict(self, ranks: Sequence[int]) -> None:
        if self.generation is not None and not self.is_detached:
            self.quorum.raise_alarm(self.generation, evict=[self.view.ids[rank] for rank in ranks])
            if self.placement.rank in ranks:
                self._quit(True, "it was evicted")

    def admit(self, joining: list[Member]) -> None:
        """Admit worker 0's ``joining``, or nobody if a worker is lost meanwhile. Every worker must call it."""
        assert self.generation is not None
        with self._lock:
            if self.placement.rank:
                self.quorum.expect_news()
                self.alarm.wait(self._timeouts.collective)
            self.quorum.raise_alarm(self.generation, joining=joining)
            self._reconfigure()

    def enter(self, prepare: Callable[[], Wish | None]) -> None:
        """Ask to join the running job until it admits this worker. ``prepare`` is called again and again meanwhile."""
        self._shown.set(None)
        wait_for_admission(self.quorum, self.founding, prepare)
        with self._lock:
            self.is_detached = False
            self._reconfigure()

    def fetch_setup_answers(self) -> None:
        self.setup_answers.load(self.notes.fetch_entry(setup_answers.KEY))

    def turn_away(self, message: str) -> NoReturn:
        """End this worker, which cannot be admitted. Its supervisor starts no other, as that would fail too."""
        if self._is_supervised:
            print(message, file=sys.stderr)
            process.exit_now(process.JOB_GONE_STATUS)
        raise ConfigurationError(message)

    def set_detached(self, is_detached: bool) -> None:
        self.is_detached = is_detached
        self._place()

    def leave(self) -> None:
        """Leave the job, so that the others go on without this worker."""
        self._has_left = True
        self._announcer.stop()
        self.quorum.leave()

    def end(self) -> str | None:
        if not self.connected:
            return super().end()
        failure = self._run_end_callbacks()
        if self.is_detached and not self.failed:
            self._quit(self.has_state, "its script ended before it took a step with the others")
        self.status.close()
        self.leave()
        self._close_generation()
        process_groups.await_dropping(1)
        cut_off = None if self.generation is None or self.view.has_quorum or self.failed else self.ending
        return super().end() or failure or cut_off

    def _next_generation(self, generation: Generation) -> Generation:
        self.quorum.raise_alarm(generation)
        if not self.quorum.wait_until(lambda: generation.next, self._timeouts.collective):
            self.failed = True
            raise CommunicationError(
                f"The workers did not agree on who goes on within timeouts.collective={self._timeouts.collective:g} s."
            )
        assert generation.next is not None
        return generation.next

    def _reconfigure(self) -> None:
        was_committing, self.is_committing = self.is_committing, True
        before, losses = self.generation, dict[str, int]()
        try:
            while True:
                generation = (
                    self._next_generation(self.generation) if self.generation is not None else self.quorum.generation
                )
                assert generation is not None
                self._close_generation()
                self.generation, self.alarm, losses = generation, generation.alarm, losses | generation.view.losses
                self._count_attempt(generation.view)
                if self.worker_id in (strays := generation.view.strays(self.group_size)):
                    self._quit(True, _STRAY)
                if strays:
                    self.quorum.raise_alarm(generation, evict=strays)
                try:
                    if not generation.alarm.is_set():
                        self._open_generation(generation, before, losses)
                        return
                except Interrupted as error:
                    self._last_error = str(error) or self._last_error
        finally:
            self.is_committing = was_committing

    def _count_attempt(self, view: View) -> None:
        self._fruitless_generations = 0 if view.losses else self._fruitless_generations + 1
        self.failures += len(view.losses) * self.has_state
        if self._fruitless_generations > _MOST_FRUITLESS_GENERATIONS:
            raise self._not_connected(RuntimeError(f"All are alive, but collectives fail. {self._last_error}"))

    def _open_generation(self, generation: Generation, before: Generation | None, losses: dict[str, int]) -> None:
        view, size = generation.view, len(generation.view.members)
        if view.members[0] == self.quorum.me and size >= self.min_workers:
            self.claims.claim_known(view)
        self._place()
        cause = describe_losses(before.view, losses) if before is not None else ""
        self.ending = self.ending or why_ending(view, cause, self.min_workers)
        generation.on_alarm.append(self.groups.interrupter())
        store = dist.PrefixStore(view.name, self._make_group(partial(store_of, view.members[0])))
        for_groups = routes.current().for_groups(store)
        self.groups.make_default(for_groups, self._backend, self._device, self._timeouts.collective, self.placement)
        self.groups.begin_generation()
        slots = [member.slot for member in view.members]
        self.store = JobStore(store, self.placement, ElasticStoreState(self.alarm, self.guard, slots, self.store.memos))
        for rebuild in [*filter(None, (each() for each in self.first_rebuilders)), *self.rebuilders]:
            rebuild()
        process_groups.drop_unused()
        self._announcer.new_view(view, None if before is None else before.view, cause, self.ending is not None)

    def _roster(self) -> list[Whereabouts]:
        return roster(self.quorum.view)

    def _choose_joiners(self, requests: Iterable[Member], view: View) -> list[Member]:
        founding, most_workers = self.founding, min(self.most_workers, MAX_WORKERS_WITH_RECOVERY)
        return admission.choose(requests, view, founding.world_size, most_workers, founding.most_hosts)

    def _close_generation(self) -> None:
        self.groups.interrupter()()
        while self.generation_cleanups:
            self.generation_cleanups.pop()()
        self.groups.retire()

    def _make_group(self, make: Callable[[], Result]) -> Result:
        def on_own_device() -> Result:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            return make()

        try:
            return process_groups.abandonable(on_own_device, self._timeouts.collective, self.alarm.is_set)
        except RuntimeError as error:
            raise Interrupted(rendezvous.first_line(error)) from None

    def _place(self) -> None:
        """Update ``placement``. A detached worker avoids rank 0, which writes files and is a broadcast's source."""
        rank, size = self.founding.rank, self.founding.world_size
        if self.generation is not None:
            rank, size = self.view.ids.index(self.quorum.me.id), len(self.view.members)
        rank = (rank or size - self.group_size) if self.is_detached else rank
        self.placement = replace(self.founding, rank=rank, world_size=size)
        self.placement_listeners[:] = [each for each in self.placement_listeners if each() is not None]
        for listener in filter(None, [each() for each in self.placement_listeners]):
            listener()

    def _quit(self, was_member: bool, cause: str) -> NoReturn:
        print(f"{self.founding.describe()} exits: {cause}.", file=sys.stderr)
        process.exit_now(process.EVICTED_STATUS if was_member else process.JOB_GONE_STATUS)
