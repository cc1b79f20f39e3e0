"""Starts this host's other workers, and ends them all if one fails."""

import os
import signal
import subprocess
import sys
import threading
import time

from lightning_distrain.launch.command import worker_command
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.process import STOPPED_STATUS, exit_now
from lightning_distrain.rng import seeds

PARENT_VARIABLE = "DISTRAIN_PARENT_PID"


_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0


def describe_exit(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )


def follow_parent(parent: int) -> None:
    """End this worker when the process that started it is gone, even if that was by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        exit_now(1)

    threading.Thread(target=watch, name="distrain-parent", daemon=True).start()


def follow_launching_worker() -> None:
    # Removed, so that this worker's own subprocesses do not inherit it.
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        follow_parent(int(parent))


class Siblings:
    """The other workers of this host: the same program, run again. If one fails, all end."""

    def __init__(self, placement: Placement) -> None:
        command, directory = worker_command()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._closed = threading.Event()
        try:
            for local_rank in range(1, placement.local_size):
                sibling = placement.sibling(local_rank)
                environment = os.environ | sibling.variables() | seeds.variables() | {PARENT_VARIABLE: str(os.getpid())}
                self._processes[sibling.rank] = subprocess.Popen(command, cwd=directory, env=environment)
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
