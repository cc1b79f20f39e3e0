"""Wait in short slices, so that timeouts, lost workers and Ctrl-C are noticed. ``on_slice`` ends a wait by raising."""

import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.comm.handle import CallQueue
from lightning_distrain.comm.shared_memory import SLICE_SECONDS

_POLL_SECONDS = 5e-5


def wait_in_slices(work: dist.Work, on_slice: Callable[[], None]) -> None:
    while True:
        try:
            work.wait(timedelta(seconds=SLICE_SECONDS))
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()  # Raises if the work failed, and not if only the slice timed out.
                return
        on_slice()


def wait_aside(work: dist.Work, on_slice: Callable[[], None]) -> None:
    """Wait for a send or a receive in another thread, because in gloo a timed wait closes the connection."""
    thread = CallQueue()
    future = thread.submit(work.wait)
    thread.close()
    wait_for_future(future, on_slice)


def wait_on_stream(work: dist.Work, tensors: object, on_slice: Callable[[], None]) -> None:
    """Make the GPU's stream wait for ``work`` without blocking the host. The ``Watchdog`` enforces the timeout.

    ``tensors`` is passed to keep them alive: torch releases them at the first wait, which the watchdog has made.
    """
    work.wait()


def wait_for_event(event: torch.Event, on_slice: Callable[[], None]) -> None:
    slice_end = time.monotonic() + SLICE_SECONDS
    while not event.query():
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > slice_end:
            on_slice()
            slice_end = time.monotonic() + SLICE_SECONDS


def wait_for_future(future: "futures.Future[Any]", on_slice: Callable[[], None]) -> None:
    while not futures.wait([future], SLICE_SECONDS).done:
        on_slice()
    future.result()
