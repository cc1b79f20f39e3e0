"""Starts this host's other workers, and ends them all if one fails."""

import sys
import threading
import time
from collections.abc import Iterable

from lightning_distrain.launch.processes import Process, Start, describe_exit
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.process import STOPPED_STATUS, exit_now

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0


class Siblings:
    """Workers of this host that are not replaced. If one fails, all end."""

    def __init__(self, places: Iterable[Placement], start: Start) -> None:
        self._processes: dict[int, Process] = {}
        self._closed = threading.Event()
        try:
            for place in places:
                self._processes[place.rank] = start(place.variables())
        except BaseException:
            self.kill()
            raise
        threading.Thread(target=self._watch, name="distrain-siblings", daemon=True).start()

    def failure(self) -> str | None:
        for rank, process in self._processes.items():
            if (status := process.poll()) not in (None, 0, STOPPED_STATUS):
                return f"Worker {rank} {describe_exit(status)}."
        return None

    def wait(self) -> str | None:
        """Wait until all have ended or one has failed. Return the failure's message, if any."""
        self._closed.set()
        try:
            while any(process.poll() is None for process in self._processes.values()) and not self.failure():
                time.sleep(_POLL_SECONDS / 5)
            return self.failure()
        finally:
            self.kill()

    def kill(self) -> None:
        self._closed.set()
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            # The delay lets the main thread run into the failure in a collective, and report it itself.
            if (failure := self.failure()) and not self._closed.wait(_GRACE_SECONDS):
                print(f"{failure} Stopping the job.", file=sys.stderr)
                self.kill()
                exit_now(1)
