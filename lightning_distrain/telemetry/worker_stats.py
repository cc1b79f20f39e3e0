"""The stats that each worker sends to the others, packed into a fixed number of bytes."""

import itertools
import operator
import struct
from collections.abc import Reversible
from typing import NamedTuple

from lightning_distrain.comm.instruments import STATS_BYTES
from lightning_distrain.comm.stopwatch import Span


class Totals(NamedTuple):
    """One worker's sums over whole steps. Times are in seconds."""

    steps: float = 0.0
    samples: float = 0.0
    data: float = 0.0
    compute: float = 0.0
    encoding: float = 0.0
    blocked: float = 0.0
    backward: float = 0.0
    """The part of ``compute`` that was spent in backward passes."""
    stalled: float = 0.0
    """The part of ``compute`` that was lost to paging, or to a full GPU's allocator."""
    travel: float = 0.0
    """The time in which a transfer was under way, whether or not it overlapped with other work."""
    payload_bytes: float = 0.0

    @property
    def work(self) -> float:
        """The time that the steps would have taken without communication."""
        return self.data + self.compute

    @property
    def seconds(self) -> float:
        return self.work + self.encoding + self.blocked

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*map(operator.sub, self, earlier))

    def per_step(self) -> "Totals":
        return Totals(*(value / (self.steps or 1) for value in self))


_HEAD = struct.Struct(f"<QI?32sd{len(Totals._fields)}d")
_PROFILING_AT = struct.calcsize("<QI")
_END = struct.Struct("<d")
_MOST_SPANS = (STATS_BYTES - _HEAD.size - _END.size) // 4
_SPANS = struct.Struct(f"<{_MOST_SPANS}I")
_PHASE_BITS = 3
_LONGEST_MICROSECONDS = (1 << 32 - _PHASE_BITS) - 1
_SHORTEST_SPAN_SHARE = 0.005
_GAP_SECONDS = 1e-3


class WorkerStats(NamedTuple):
    token: int
    """A random id that tells a worker from any other that later takes its rank. 0: the worker has no figures."""
    node_rank: int
    is_profiling: bool
    host: str
    memory_bytes: float
    totals: Totals
    timeline: bytes = b""

    def pack(self) -> bytes:
        host = self.host.encode(errors="replace")
        head = _HEAD.pack(self.token, self.node_rank, self.is_profiling, host, self.memory_bytes, *self.totals)
        return (head + self.timeline).ljust(STATS_BYTES, b"\0")

    @staticmethod
    def says_profiling(data: bytes) -> bool:
        return bool(data[_PROFILING_AT])

    @classmethod
    def unpack(cls, data: bytes) -> "WorkerStats":
        token, node_rank, is_profiling, host, memory, *totals = _HEAD.unpack_from(data)
        name = host.rstrip(b"\0").decode(errors="ignore")
        return cls(token, node_rank, is_profiling, name, memory, Totals(*totals), data[_HEAD.size :])


def pack_timeline(spans: Reversible[Span], step_seconds: float) -> bytes:
    """Pack as many of the latest spans as fit. One that is tiny compared with a step is merged into the next."""
    kept: list[list[float]] = []
    end = start = 0.0
    for span in itertools.islice(reversed(spans), 8 * _MOST_SPANS):
        if not kept:
            end = span.end
        elif start - span.end > _GAP_SECONDS:
            kept.append([0, start - span.end])
        if kept and (span.phase == kept[-1][0] or span.seconds < _SHORTEST_SPAN_SHARE * step_seconds):
            kept[-1][1] += span.seconds
        else:
            kept.append([span.phase, span.seconds])
        if len(kept) > _MOST_SPANS:
            break
        start = span.end - span.seconds
    words = [
        min(round(1e6 * seconds), _LONGEST_MICROSECONDS) << _PHASE_BITS | int(phase)
        for phase, seconds in kept[:_MOST_SPANS]
    ]
    return _END.pack(end) + _SPANS.pack(*words, *[0] * (_MOST_SPANS - len(words)))


def unpack_timeline(timeline: bytes, after: float) -> list[Span]:
    """Return the spans that end later than ``after``, in order and clipped to begin no earlier."""
    (end,) = _END.unpack_from(timeline)
    spans = []
    for word in _SPANS.unpack_from(timeline, _END.size):
        phase, seconds = word & (1 << _PHASE_BITS) - 1, (word >> _PHASE_BITS) / 1e6
        if end - after < 1e-4:
            break
        if phase:
            spans.append(Span(phase, end, min(seconds, end - after)))
        end -= seconds
    return spans[::-1]
