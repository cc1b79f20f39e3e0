"""The counters and timers that a communicator shares with all its transports."""

from dataclasses import dataclass, field

from lightning_distrain.comm.stopwatch import Stopwatch
from lightning_distrain.comm.watchdog import Watchdog

SAMPLING_STEPS = 25
"""The number of steps between readings of memory use and gradient norms."""
STATS_BYTES = 320


@dataclass
class Traffic:
    """What this worker has communicated."""

    collectives: int = 0
    bytes_sent: int = 0
    """The payload that this worker has sent, assuming ring algorithms. TCP headers are not counted."""
    seconds_waited: float = 0.0
    """The time spent blocked in collectives. Transfers that overlap with other work add nothing."""


@dataclass
class StatsSlots:
    """Worker stats that travel with the messages that are sent anyway, so that metrics need no collective."""

    own: bytes = bytes(STATS_BYTES)
    received: dict[int, bytes] = field(default_factory=dict)
    """The latest stats of each rank, including this worker's own from the same moment."""


@dataclass
class Instruments:
    stopwatch: Stopwatch
    watchdog: Watchdog
    traffic: Traffic = field(default_factory=Traffic)
    all_stats: StatsSlots = field(default_factory=StatsSlots)
    bytes_within_hosts: int = 0
    """The bytes sent in subgroups that stay within a host, as under the hierarchical strategy."""
