"""What a launcher needs of a worker's process: starting it, reading its end, and ending it with its parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import psutil

from lightning_distrain.launch.command import worker_command
from lightning_distrain.membership.process import exit_now
from lightning_distrain.rng import seeds

_PARENT_VARIABLE = "DISTRAIN_PARENT_PID"
_POLL_SECONDS = 0.1


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> object: ...


Start = Callable[[dict[str, str]], Process]
"""Starts a worker with these environment variables, as a fork or as a new run of the script."""


class Script:
    """The running program, to be run again as a worker."""

    def __init__(self) -> None:
        self._command, self._directory = worker_command()

    def start(self, variables: dict[str, str], **options: Any) -> Process:
        environment = os.environ | variables | seeds.variables() | {_PARENT_VARIABLE: str(os.getpid())}
        return subprocess.Popen(self._command, cwd=self._directory, env=environment, **options)


def describe_exit(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )


def follow_parent(parent: int) -> None:
    """End this worker when the process that started it is gone, even if that was by SIGKILL."""

    def watch() -> None:
        if sys.platform == "win32":  # An orphan keeps its parent's id, and in a venv the parent is a go-between.
            with suppress(psutil.NoSuchProcess):
                psutil.Process(parent).wait()
        else:
            while os.getppid() == parent:
                time.sleep(_POLL_SECONDS)
        exit_now(1)

    threading.Thread(target=watch, name="distrain-parent", daemon=True).start()


def follow_launching_worker() -> None:
    # Removed, so that this worker's own subprocesses do not inherit it.
    if parent := os.environ.pop(_PARENT_VARIABLE, None):
        follow_parent(int(parent))
