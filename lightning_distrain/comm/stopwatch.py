"""Says which phase each moment of training belongs to. On a GPU it reads the device's clock, and never waits for it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_MOST_UNREAD = 512
_KEPT_SPANS = 20_000


class Phase(IntEnum):
    OUTSIDE = 0
    """No part of a step: set-up, evaluation, checkpoints."""
    DATA = 1
    COMPUTE = 2
    BACKWARD = 3
    ENCODING = 4
    BLOCKED = 5


class Span(NamedTuple):
    phase: int
    end: float
    """By the wall clock."""
    seconds: float


class _Mark(NamedTuple):
    wall: float
    steady: float
    event: Any


class Stopwatch:
    """The loop moves it from phase to phase with ``enter``, and our own code interrupts that with ``timing``."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = [0.0] * len(Phase)
        self.spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.keeps_spans = False
        self._device = device if device.type == "cuda" else None
        self._base = self._phase = Phase.OUTSIDE
        self._nested: list[Phase] = []
        self._since: _Mark | None = None
        self._unread: deque[tuple[Phase, _Mark, _Mark, Callable[[], None] | None]] = deque()
        self._clock = 0.0
        self._flights: deque[Callable[[], bool]] = deque()
        self._polled_at = self._hidden_seconds = self._stream_seconds = 0.0
        self._stream: torch.cuda.Stream | None = None
        self._stream_flights: deque[tuple[Any, Any]] = deque(maxlen=_MOST_UNREAD)
        self._landed: Any = None
        self._cpu_at_turn = self._loader_cpu_seconds = 0.0

    @property
    def travel_seconds(self) -> float:
        """In which a transfer was under way, hidden or not."""
        return max(self.seconds[Phase.BLOCKED] + self._hidden_seconds, self._stream_seconds)

    @property
    def loader_cpu_share(self) -> float:
        """Of the wait for batches, in which this process was computing and not blocked."""
        return min(1.0, self._loader_cpu_seconds / (self.seconds[Phase.DATA] or 1.0))

    def enter(self, phase: Phase) -> None:
        self._base = phase
        self._turn()

    def timing(self, phase: Phase) -> "_Timing":
        """A context, which also labels the phase in ``torch.profiler``."""
        return _Timing(self, phase)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Nothing inside belongs to a step."""
        earlier = self._base
        self.enter(Phase.OUTSIDE)
        try:
            yield
        finally:
            self.enter(earlier)

    def lap(self, on_read: Callable[[], None]) -> None:
        """Calls ``on_read`` when ``seconds`` has reached this moment: at once, or when the GPU has."""
        self._close_span(on_read)
        self.read()

    def read(self, wait: bool = False) -> None:
        while self._unread:
            phase, start, end, on_read = self._unread[0]
            if end.event is None:
                seconds = end.steady - start.steady
            elif wait or end.event.query():
                end.event.synchronize()
                seconds = start.event.elapsed_time(end.event) / 1000
            else:
                return
            self._unread.popleft()
            self.seconds[phase] += seconds
            if self.keeps_spans and phase:
                # A GPU may be behind the host, and never ahead.
                self._clock = end.wall if end.event is None else max(self._clock + seconds, end.wall)
                self.spans.append(Span(phase, self._clock, seconds))
            if on_read is not None:
                self._read_stream_flights()
                on_read()

    def note_flight(self, is_over: Callable[[], bool]) -> None:
        """A transfer that goes on behind the worker's own work."""
        if self._phase:
            if not self._flights:
                self._polled_at = time.perf_counter()
            self._flights.append(is_over)

    def note_stream_flight(self, work: dist.Work) -> None:
        """The same for NCCL, which the host runs ahead of. The caller must keep the tensors until it has waited."""
        if self._phase and self._device is not None:
            self._stream = self._stream or torch.cuda.Stream(self._device)
            start = self._event()
            with torch.cuda.stream(self._stream):
                work.wait()
                self._stream_flights.append((start, self._event()))

    def poll(self) -> None:
        if not self._flights:
            return
        while self._flights and self._flights[0]():
            self._flights.popleft()
        now = time.perf_counter()
        if self._phase not in (Phase.OUTSIDE, Phase.BLOCKED):
            # One that has ended did so at some time since the last look.
            self._hidden_seconds += (now - self._polled_at) * (1.0 if self._flights else 0.5)
        self._polled_at = now

    def _turn(self) -> None:
        phase = self._nested[-1] if self._nested and self._base else self._base
        if phase != self._phase:
            if Phase.DATA in (phase, self._phase):
                earlier, self._cpu_at_turn = self._cpu_at_turn, time.process_time()
                self._loader_cpu_seconds += (self._cpu_at_turn - earlier) * (self._phase == Phase.DATA)
            self._close_span(None)
            self._phase = phase
            if self._device is None or len(self._unread) > _MOST_UNREAD:
                self.read()

    def _close_span(self, on_read: Callable[[], None] | None) -> None:
        self.poll()
        now = _Mark(time.time(), time.perf_counter(), None if self._device is None else self._event())
        self._unread.append((self._phase, self._since or now, now, on_read))
        self._since = now

    def _event(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def _read_stream_flights(self) -> None:
        while self._stream_flights and self._stream_flights[0][1].query() and self._stream_flights[0][0].query():
            start, end = self._stream_flights.popleft()
            since = [each.elapsed_time(end) for each in (start, self._landed) if each is not None]
            self._stream_seconds += max(0.0, min(since)) / 1000
            self._landed = end


class _Timing:
    __slots__ = ("_label", "_phase", "_watch")

    def __init__(self, watch: Stopwatch, phase: Phase) -> None:
        # Our own threads work behind the step. A GPU's backward pass has a thread too, but the loop waits for it.
        self._watch = None if threading.current_thread().name.startswith("distrain") else watch
        self._phase = phase
        self._label: Any = None

    def __enter__(self) -> None:
        if (watch := self._watch) is not None:
            watch._nested.append(self._phase)
            watch._turn()
            if torch.autograd._profiler_enabled():
                self._label = torch.profiler.record_function(f"distrain::{self._phase.name.lower()}")
                self._label.__enter__()

    def __exit__(self, *_: object) -> None:
        if (watch := self._watch) is not None:
            if self._label is not None:
                self._label.__exit__(None, None, None)
            watch._nested.pop()
            watch._turn()
