"""Starts this host's other workers, and sees to it that none outlives a failure."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

import torch

from lightning_distrain.launch.command import worker_command
from lightning_distrain.membership.placement import Placement
from lightning_distrain.rng import seeds

PARENT_VARIABLE = "DISTRAIN_PARENT_PID"
STOPPED_STATUS = 128 + signal.SIGTERM
"""The exit status of workers that stopped in good order after a SIGTERM."""

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""The second is what SLURM is asked to send before it ends and requeues a job."""

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def share_cores(local_size: int) -> None:
    """Workers that each take every core are many times slower than workers that share them."""
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // local_size)))


def describe_exit(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )


def handle_unless_taken(number: int, handler: Callable[[], None]) -> Callable[[], object]:
    """Call ``handler`` on a signal that would otherwise end this process. Returns what undoes that."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number):
        return lambda: None
    signal.signal(number, lambda *_: handler())
    return lambda: signal.signal(number, signal.SIG_DFL)


def exit_now(status: int) -> NoReturn:
    """Ends this process and its loader workers, whatever the main thread is waiting for."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def follow_parent(parent: int) -> None:
    """Ends this worker when the process that started it is gone, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        exit_now(1)

    threading.Thread(target=watch, name="distrain-parent", daemon=True).start()


def end_with_parent() -> None:
    """At once, and even if this process is frozen. Linux only, and the parent's thread counts, not its process."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@cache
def end_forks_with_this_process() -> None:
    """A forked loader worker would keep a dead worker's sockets open for seconds."""
    if hasattr(os, "register_at_fork"):
        from_main = threading.local()
        os.register_at_fork(
            before=lambda: setattr(from_main, "is_so", threading.current_thread() is threading.main_thread()),
            after_in_child=lambda: end_with_parent() if from_main.is_so else None,
        )


def follow_launching_worker() -> None:
    # Removed, so that the worker's own subprocesses do not take it for theirs.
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
        """Waits until all have ended, or one has failed. Returns the failure."""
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
            # The grace lets the main thread meet the failure in a collective, and report it itself.
            if (failure := self.failure()) and not self._closed.wait(_GRACE_SECONDS):
                print(f"{failure} Stopping the job.", file=sys.stderr)
                self.kill()
                exit_now(1)
