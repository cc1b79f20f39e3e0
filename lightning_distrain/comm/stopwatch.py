"""Measure the time spent in each phase of training. On a GPU, this uses events and does not block the host."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

import torch

_MOST_UNREAD = 512
_KEPT_SPANS = 20_000
_MAIN_THREAD = threading.main_thread().ident


class Phase(IntEnum):
    OUTSIDE = 0
    """Time that belongs to no step: set-up, evaluation and checkpoints."""
    DATA = 1
    COMPUTE = 2
    BACKWARD = 3
    ENCODING = 4
    BLOCKED = 5


class Span(NamedTuple):
    phase: int
    end: float
    """The wall-clock time at which the span ended."""
    seconds: float


_HIDES_NOTHING = (Phase.OUTSIDE, Phase.BLOCKED)
_UNTIMED = nullcontext()


class Stopwatch:
    """Adds up the time in each phase. The loop sets the phase with ``enter``, and ``timing`` overrides it for a block.

    A change of phase is only recorded, as CPU caches are cold between the model's operations. ``read`` does the sums.
    """

    def __init__(self, device: torch.device) -> None:
        self.seconds = [0.0] * len(Phase)
        self.spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.keeps_spans = False
        self._device = device if device.type == "cuda" else None
        self._base = self._phase = Phase.OUTSIDE
        self._nested: list[Phase] = []
        self._timings = [_Timing(self, phase) for phase in Phase]
        self._unread: deque[tuple[Phase, float, Any, Callable[[], None] | None]] = deque()
        """The spans not yet added up: the phase, the end by the host's clock and as a GPU event, and a callback."""
        self._read_until: tuple[float, Any] | None = None
        self._clock = 0.0
        self._flights: deque[Callable[[], bool]] = deque()
        self._polled_at = self._hidden_seconds = self._stream_seconds = 0.0
        self._own_stream: torch.Stream | None = None
        """The stream on which the last step ended. Events on a prefetcher's stream could make time run backwards."""
        self._stream_flights: deque[tuple[Any, Any]] = deque(maxlen=_MOST_UNREAD)
        self._landed: Any = None
        self._cpu_at_turn: float | None = None
        self._loader_cpu_seconds = self._loader_seconds = 0.0

    @property
    def travel_seconds(self) -> float:
        """The time during which a transfer was under way, whether or not it overlapped with computation."""
        return max(self.seconds[Phase.BLOCKED] + self._hidden_seconds, self._stream_seconds)

    @property
    def loader_cpu_share(self) -> float:
        """The share of the wait for batches that this process spent on the CPU. It needs ``keeps_spans``."""
        return min(1.0, self._loader_cpu_seconds / (self._loader_seconds or 1.0))

    def pause(self) -> None:
        """Count the time as outside training, until another phase is entered."""
        self.enter(Phase.OUTSIDE)

    def enter(self, phase: Phase) -> None:
        self._base = phase
        self._turn()

    def timing(self, phase: Phase) -> AbstractContextManager[None]:
        """Return a context that counts its time as ``phase`` and labels it in ``torch.profiler``."""
        # Our background threads do not hold up the step. Any other thread may, so it is timed.
        is_behind = threading.get_ident() != _MAIN_THREAD and threading.current_thread().name.startswith("distrain")
        return _UNTIMED if is_behind else self._timings[phase]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Count the time inside the block as outside training."""
        earlier = self._base
        self.enter(Phase.OUTSIDE)
        try:
            yield
        finally:
            self.enter(earlier)

    def lap(self, on_read: Callable[[], None]) -> None:
        """Call ``on_read`` once ``seconds`` includes this moment: at once on a CPU, or when the GPU has caught up."""
        self.poll()
        self._own_stream = None
        self._unread.append((self._phase, time.perf_counter(), self._device and self._event(), on_read))
        self.read()

    def read(self, wait: bool = False) -> None:
        to_wall = time.time() - time.perf_counter()
        while self._unread:
            phase, end, event, on_read = self._unread[0]
            start, start_event = self._read_until or (end, event)
            if event is None:
                seconds = end - start
            elif wait or event.query():
                event.synchronize()
                seconds = max(0.0, start_event.elapsed_time(event) / 1000)
            else:
                return
            self._unread.popleft()
            self._read_until = end, event
            self.seconds[phase] += seconds
            if self.keeps_spans and phase:
                # A GPU may be behind the host, and never ahead.
                self._clock = max(end + to_wall, 0.0 if event is None else self._clock + seconds)
                self.spans.append(Span(phase, self._clock, seconds))
                self._loader_seconds += seconds * (phase == Phase.DATA)
            if on_read is not None:
                self._read_stream_flights()
                on_read()

    def note_flight(self, is_over: Callable[[], bool]) -> None:
        """Track a background transfer until ``is_over`` returns true."""
        if self._phase:
            if not self._flights:
                self._polled_at = time.perf_counter()
            self._flights.append(is_over)

    def note_stream_flight(self, end: torch.Event) -> None:
        """Track an NCCL transfer that has just been started, until the GPU reaches ``end``."""
        if self._phase and self._device is not None:
            self._stream_flights.append((self._event(), end))

    def poll(self) -> None:
        if not self._flights:
            return
        while self._flights and self._flights[0]():
            self._flights.popleft()
        now = time.perf_counter()
        if self._phase not in _HIDES_NOTHING:
            # The last transfer ended at an unknown time since the previous poll, so count half.
            self._hidden_seconds += (now - self._polled_at) * (1.0 if self._flights else 0.5)
        self._polled_at = now

    def _turn(self) -> None:
        earlier, phase = self._phase, self._nested[-1] if self._nested and self._base else self._base
        if phase is earlier:
            return
        if self._flights and (earlier in _HIDES_NOTHING or phase in _HIDES_NOTHING):
            self.poll()
        if self.keeps_spans and Phase.DATA in (earlier, phase):
            self._note_loader_cpu(is_over=earlier is Phase.DATA)
        self._phase = phase
        self._unread.append((earlier, time.perf_counter(), self._device and self._event(), None))
        if len(self._unread) > _MOST_UNREAD:
            self.read()

    def _note_loader_cpu(self, is_over: bool) -> None:
        if is_over and self._cpu_at_turn is not None:
            self._loader_cpu_seconds += time.process_time() - self._cpu_at_turn
        self._cpu_at_turn = None if is_over else time.process_time()

    def _event(self) -> Any:
        self._own_stream = self._own_stream or torch.accelerator.current_stream(self._device)
        event = torch.Event(self._device, enable_timing=True)
        event.record(self._own_stream)
        return event

    def _read_stream_flights(self) -> None:
        while self._stream_flights and self._stream_flights[0][1].query() and self._stream_flights[0][0].query():
            start, end = self._stream_flights.popleft()
            since = [each.elapsed_time(end) for each in (start, self._landed) if each is not None]
            self._stream_seconds += max(0.0, min(since)) / 1000
            self._landed = end


class _Timing:
    def __init__(self, watch: Stopwatch, phase: Phase) -> None:
        self._watch, self._phase = watch, phase
        self._labels: list[Any] = []

    def __enter__(self) -> None:
        self._watch._nested.append(self._phase)
        self._watch._turn()
        self._labels.append(self._label() if torch.autograd._profiler_enabled() else None)

    def __exit__(self, *_: object) -> None:
        if (label := self._labels.pop()) is not None:
            label.__exit__(None, None, None)
        self._watch._nested.pop()
        self._watch._turn()

    def _label(self) -> Any:
        return torch.profiler.record_function(f"distrain::{self._phase.name.lower()}").__enter__()
