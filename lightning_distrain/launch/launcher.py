"""Starts a host's workers, and ends them all if one fails. The ``Supervisor`` is the variant that replaces them."""

import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_distrain.launch.processes import Process, Start, describe_exit
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.process import STOPPED_STATUS, exit_now

POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0


@dataclass
class Worker:
    """A worker's process. Only the ``Supervisor`` uses the fields that have defaults."""

    placement: Placement
    process: Process
    id: str = ""
    restarts: int = 0
    is_written_off: bool = False
    """Whether the job has gone on without this worker."""
    last_running: float = field(default_factory=time.monotonic)


class Launcher:
    def __init__(self, start: Start) -> None:
        self._start_process = start
        self._workers: list[Worker] = []
        self._is_ending = threading.Event()

    def launch(self, placements: Iterable[Placement]) -> None:
        try:
            for placement in placements:
                self._workers.append(self._start(placement))
        except BaseException:
            self.kill()
            raise

    def watch(self) -> None:
        """End this process, which is a worker itself, soon after one of the others has failed."""
        threading.Thread(target=self._watch, name="distrain-launcher", daemon=True).start()

    def wait(self) -> str | None:
        """Wait until the job is over on this host, and return the cause if it has failed. No worker is left running."""
        self._is_ending.set()
        try:
            self._follow()
            return self._failure()
        finally:
            self.kill()

    def kill(self) -> None:
        self._is_ending.set()
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.wait()

    def _start(self, placement: Placement) -> Worker:
        return Worker(placement, self._start_process(placement.variables()))

    def _running(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.process.poll() is None]

    def _follow(self) -> None:
        while self._running() and not self._failure():
            time.sleep(POLL_SECONDS / 5)

    def _failure(self) -> str | None:
        for worker in self._workers:
            if (status := worker.process.poll()) not in (None, 0, STOPPED_STATUS):
                return f"Worker {worker.placement.rank} {describe_exit(status)}."
        return None

    def _watch(self) -> None:
        while not self._is_ending.wait(POLL_SECONDS):
            # The delay lets the main thread run into the failure in a collective, and report it itself.
            if (failure := self._failure()) and not self._is_ending.wait(_GRACE_SECONDS):
                print(f"{failure} Stopping the job.", file=sys.stderr)
                self.kill()
                exit_now(1)
