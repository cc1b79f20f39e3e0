"""Helpers for a worker's own process: its launcher's variables, its signals and its exit."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

import torch

SUPERVISED = "DISTRAIN_WORKER_ID"
EVICTED_STATUS, JOB_GONE_STATUS, OTHER_SLOT_STATUS = 75, 76, 77
RESTARTS = "DISTRAIN_RESTART_COUNT"
STOPPED_STATUS = 128 + signal.SIGTERM
"""The exit status of workers that stopped cleanly after a SIGTERM."""
SIGNALS_FOR_ALL = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
"""The signals that stop the whole job. SLURM is asked to send SIGUSR1 before it requeues one. Windows has none."""
STOP_SIGNALS = (signal.SIGTERM, *SIGNALS_FOR_ALL)
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def is_supervised() -> bool:
    return SUPERVISED in os.environ


def is_replacement() -> bool:
    return os.environ.get(RESTARTS, "0") != "0"


def share_cores(local_size: int) -> None:
    """Limit torch's threads to this worker's share of the cores. Workers that each take all are many times slower."""
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // local_size)))


def handle_unless_taken(number: int, handler: Callable[[], None]) -> Callable[[], object]:
    """Call ``handler`` on this signal, unless it is handled or ignored already. Return a function that undoes that."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number):
        return lambda: None
    signal.signal(number, lambda *_: handler())
    return lambda: signal.signal(number, signal.SIG_DFL)


def exit_now(status: int) -> NoReturn:
    """End this process and its loader workers at once, whatever the main thread is waiting for."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def end_with_parent() -> None:
    """Have Linux kill this process, even if it is frozen, as soon as the thread that started it ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@cache
def end_forks_with_this_process() -> None:
    """Make forks of the main thread end with this process, so that no loader keeps a dead worker's sockets open."""
    if hasattr(os, "register_at_fork"):
        from_main = threading.local()
        os.register_at_fork(
            before=lambda: setattr(from_main, "is_so", threading.current_thread() is threading.main_thread()),
            after_in_child=lambda: end_with_parent() if from_main.is_so else None,
        )
