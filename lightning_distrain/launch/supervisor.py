"""Starts a host's workers and stays outside the job. It replaces those that die, and its exit status is the job's."""

import itertools
import os
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch.distributed import Store

from lightning_distrain.config import DistributedConfig, recovery_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.launch import open_job
from lightning_distrain.launch.launcher import POLL_SECONDS, Launcher, Worker
from lightning_distrain.launch.processes import Process, Start, describe_exit
from lightning_distrain.membership import network, private_network, routes
from lightning_distrain.membership.elastic import failures, process_groups, rendezvous_server
from lightning_distrain.membership.elastic.rendezvous_server import Note, note_at, read_note
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.process import (
    EVICTED_STATUS,
    JOB_GONE_STATUS,
    OTHER_SLOT_STATUS,
    RESTARTS,
    STOPPED_STATUS,
    SUPERVISED,
)

_POLLS_FOR_A_LOOK = 10
_GRACE_SECONDS = 3.0
_CHAIN_SECONDS = 30.0
"""A failure within this time of another, plus the wait for a replacement, may be a consequence of it."""


class Supervisor(Launcher):
    def __init__(
        self,
        placement: Placement,
        config: DistributedConfig,
        start: Start,
        prepare: Callable[[dict[str, str]], None] = lambda _: None,
        serve: Callable[[socket.socket, Placement, float], Store] = rendezvous_server.serve,
    ) -> None:
        """``start(variables)`` starts a worker. ``prepare(variables)`` may get a spare ready for a later start."""
        super().__init__(start)
        self._recovery, self._prepare = recovery_for(config), prepare
        self._server: Store | None = None
        self._door: socket.socket | None = None
        """The server's socket, until it has been closed to all but the founders."""
        own = routes.current()
        process_groups.quieten()
        # Without gateways, hosts that share a machine share the first one's rendezvous server.
        if placement.node_rank == 0 or own.is_encrypted or not network.is_own_address(placement.address):
            with suppress(*[ConfigurationError] if placement.node_rank else []):
                listener = own.listen(placement)
                placement = replace(placement, port=own.job_port(placement, listener))
                self._door = listener.dup() if placement.spans_hosts else None
                self._server = serve(listener, placement, _GRACE_SECONDS)
        if placement.most_hosts and self._server is not None:
            placement = open_job.find_place(placement, self._server, config.timeouts.startup)
        self._placement = placement
        self._is_stopping = False
        self._last_note: Note | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="distrain-")
        self._failures = Path(self._folder.name) / "failures"
        self._failures.touch()

    @property
    def was_stopped(self) -> bool:
        """Whether the workers, which must have ended, were asked to stop."""
        return self._is_stopping or self._decisive_exit()[1] == STOPPED_STATUS

    def stop(self, number: int, _: object = None) -> None:
        """Forward a stop signal to the workers."""
        self._is_stopping = True
        for worker in self._running():
            os.kill(worker.process.pid, number)

    def run(self) -> str | None:
        """Run this host's workers, and return the cause if the job has not finished."""
        try:
            self.launch(map(self._placement.sibling, range(self._placement.local_size)))
            return self.wait()
        finally:
            self._server = None
            if self._door is not None:
                self._door.close()
            self._folder.cleanup()

    def _follow(self) -> None:
        self._prepare_spare()  # Now, because its imports would take cores from the first training steps.
        for poll in itertools.cycle(range(_POLLS_FOR_A_LOOK)):
            if not poll or any(worker.id and worker.process.poll() is not None for worker in self._workers):
                self._look()
                if not self._running():
                    return
            time.sleep(POLL_SECONDS)

    def _start(self, placement: Placement, restarts: int = 0) -> Worker:
        name = uuid.uuid4().hex
        if placement.most_hosts and (note := self._note()):
            placement = open_job.with_free_slot(placement, note, {each.placement.slot for each in self._running()})
        own = {SUPERVISED: name, RESTARTS: str(restarts), failures.VARIABLE: str(self._failures)}
        process = self._start_process(
            placement.variables() | own | {rendezvous_server.COMMAND: rendezvous_server.command_of(self._placement)}
        )
        return Worker(placement, process, name, restarts)

    def _note(self) -> Note | None:
        note = (
            note_at(self._placement.address, self._placement.port) if self._server is None else read_note(self._server)
        )
        if note and (self._last_note is None or note.view.generation >= self._last_note.view.generation):
            self._last_note = note
        if note and self._door is not None:
            with self._door:
                private_network.admit_only(self._door, note.addresses)
            self._door = None
        return self._last_note

    def _follow_verdict(self) -> None:
        """Restart this host's workers if the other half of a divided job is further on, so that they join it."""
        if (
            self._server is None
            or self._is_stopping
            or (winner := read_note(self._server, rendezvous_server.VERDICT)) is None
        ):
            return
        print("The other half of the job is further on, so this host's workers join it.", file=sys.stderr, flush=True)
        self.kill()
        rendezvous_server.write_note(self._server, winner)
        self._server.delete_key(rendezvous_server.VERDICT)
        self._last_note = winner
        for index, worker in enumerate(self._workers):
            self._workers[index] = self._start(worker.placement, worker.restarts)

    def _look(self) -> None:
        self._follow_verdict()
        statuses = [worker.process.poll() for worker in self._workers]
        note, now, host = self._note(), time.monotonic(), self._placement.host_id
        members = [] if note is None else note.view.ids
        has_members_here = any(worker.id in members for worker in self._running())
        has_members_elsewhere = note is not None and any(each.host != host for each in note.view.members)
        is_over = self._is_stopping or bool({0, JOB_GONE_STATUS} & set(statuses))
        if note is not None:
            is_over |= note.is_ending or not (has_members_here or has_members_elsewhere)
        for index, (worker, status) in enumerate(zip(self._workers, statuses, strict=True)):
            if status is None:
                if not _is_suspended(worker.process):
                    worker.last_running = now
                is_frozen = now - worker.last_running > self._recovery.heartbeat_timeout
                is_waiting = note is not None and worker.id not in members and not has_members_here
                if (note and worker.id in note.view.lost) or (is_over and (is_frozen or is_waiting)):
                    worker.is_written_off = True
                    worker.process.kill()
            elif status == OTHER_SLOT_STATUS and not is_over:
                self._workers[index] = self._start(worker.placement, worker.restarts)
            elif note is None and status > 0:
                # A replacement would repeat an error from before the job's start.
                for other in self._workers if now - worker.last_running > _GRACE_SECONDS else ():
                    other.process.kill()
            elif status and (worker.id not in members or not (is_over or has_members_here)):
                self._write_off(index, status, may_replace=not is_over)
        if note and not is_over:
            self._prepare_spare()

    def _prepare_spare(self) -> None:
        if any(worker.restarts < self._recovery.restarts for worker in self._workers):
            self._prepare(self._placement.sibling(self._placement.local_size - 1).variables())

    def _write_off(self, index: int, status: int, may_replace: bool) -> None:
        worker, limit = self._workers[index], self._recovery.restarts
        report = f"{worker.placement.describe()} {describe_exit(status)}"
        if any(each.worker == worker.id and each.would_recur for each in failures.read(self._failures)):
            print(f"{report}, and is not replaced, because its settings cannot work.", file=sys.stderr, flush=True)
        elif may_replace and worker.id and worker.restarts < limit:
            print(f"{report}. Starting replacement {worker.restarts + 1} of {limit}.", file=sys.stderr, flush=True)
            self._workers[index] = self._start(worker.placement, worker.restarts + 1)
        elif may_replace and worker.id:
            fate = f"is given up: recovery.max_restarts={limit}" if limit else "is not replaced"
            print(f"{report}, and {fate}.", file=sys.stderr, flush=True)
        worker.is_written_off, worker.id = True, ""

    def _decisive_exit(self) -> tuple[Worker, int]:
        """Return the job's exit status and its worker: one that raised, else one that finished, else the first."""
        ended = [(worker, worker.process.poll() or 0) for worker in self._workers]
        counted = [(worker, status) for worker, status in ended if not worker.is_written_off]
        failed = [each for each in counted if each[1] > 0 and each[1] not in (EVICTED_STATUS, JOB_GONE_STATUS)]
        return (failed or [each for each in ended if each[1] == 0] or ended)[0]

    def _failure(self) -> str | None:
        worker, status = self._decisive_exit()
        if status == 0:
            return None
        cause = failures.first_cause(failures.read(self._failures), self._recovery.replacement_timeout + _CHAIN_SECONDS)
        last = f"Worker {worker.placement.rank} {describe_exit(status)}."
        return f"The job has failed. {f'The first cause: {cause}' if cause else last}"


def _is_suspended(process: Process) -> bool:
    with suppress(ChildProcessError, AttributeError):
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
