"""Enforces the deadlines of NCCL's collectives, and waits for the GPU without trusting an aborted one's results.

Only a stream waits for such a collective. The host then blocks wherever it next needs the GPU, which may be in the
user's code. So a thread keeps the time, and frees the host by aborting the collective.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm.shared_memory import SLICE_SECONDS
from lightning_distrain.comm.waiting import wait_for_event
from lightning_distrain.errors import CommunicationError
from lightning_distrain.membership.job import Job
from lightning_distrain.membership.process import exit_now

_STUCK_SECONDS = 30.0


class _Flight(NamedTuple):
    group: dist.ProcessGroup
    end: torch.Event
    check: Callable[[], None]
    on_end: Callable[[], None]


class Watchdog:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.awaited = 0
        """The number of collectives that a stream has been made to wait for."""
        self._confirmed = 0
        self._job, self._device = job, device
        self._stream: torch.cuda.Stream | None = None
        self._flights: deque[_Flight] = deque()
        self._lock, self._is_running = threading.Lock(), False

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not self._flights or self._flights[-1].end.query()

    def watch(
        self, group: dist.ProcessGroup, work: dist.Work, check: Callable[[], None], on_end: Callable[[], None]
    ) -> torch.Event:
        """Return an event that follows ``work``. Until then, call ``check``, and abort if that raises.

        The caller must keep the tensors alive until its own stream has waited, as torch releases them here.
        """
        # An event, because torch also reports a failed work as completed while its kernel still blocks the GPU.
        self._stream = self._stream or torch.cuda.Stream(self._device)
        end = torch.Event(self._device, enable_timing=True)
        with torch.cuda.stream(self._stream):
            work.wait()
            end.record(self._stream)
        with self._lock:
            self._flights.append(_Flight(group, end, check, on_end))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="distrain-watchdog", daemon=True).start()
        return end

    def read(self, tensor: Tensor, on_slice: Callable[[], None] = lambda: None) -> Tensor:
        """Return the tensor on the CPU. Unlike ``cpu()``, it lets signal handlers run, and raises after an abort."""
        if not tensor.is_cuda:
            return tensor.cpu()
        copy = tensor.to("cpu", non_blocking=True)
        self._wait(tensor.device, on_slice)
        return copy

    def confirm(self, on_slice: Callable[[], None] = lambda: None) -> None:
        """Wait until the collectives that the stream waits for have ended, and raise if they were aborted."""
        if self._confirmed != self.awaited:
            self._wait(self._device, on_slice)

    def _wait(self, device: torch.device, on_slice: Callable[[], None]) -> None:
        awaited = self.awaited
        try:
            wait_for_event(torch.accelerator.current_stream(device).record_event(), on_slice)
        except (KeyboardInterrupt, SystemExit):
            self._job.failed |= not self.is_idle  # So that the clean-up aborts, and does not wait.
            raise
        self._job.raise_if_aborted()
        self._confirmed = awaited

    def _run(self) -> None:
        torch.cuda.set_device(self._device)  # Or freeing an event here would open a context on the first GPU.
        try:
            while True:
                time.sleep(SLICE_SECONDS)
                if (flight := self._oldest_unfinished()) is None:
                    return
                try:
                    flight.check()
                except CommunicationError as error:
                    self._abort(flight, str(error))
        except BaseException:
            self._is_running = False  # The next collective starts another thread.
            raise

    def _oldest_unfinished(self) -> _Flight | None:
        """Drop the flights that have ended, and return the next. Without one, the thread must end."""
        while self._flights and self._flights[0].end.query():
            with self._lock:
                flight = self._flights.popleft()
            if not self._job.failed:  # Otherwise the others may still ask where this worker waited.
                flight.on_end()
        with self._lock:
            self._is_running = bool(self._flights)
            return self._flights[0] if self._flights else None

    def _abort(self, flight: _Flight, cause: str) -> None:
        self._job.abort_on_gpus(cause, flight.group)
        deadline = time.monotonic() + _STUCK_SECONDS
        while not flight.end.query():
            if time.monotonic() > deadline:
                print(f"CommunicationError: {cause} The GPU is still blocked, so this worker exits.", file=sys.stderr)
                exit_now(1)
            time.sleep(SLICE_SECONDS)
