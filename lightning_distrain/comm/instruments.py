"""What a courier and all of its channels count."""

from dataclasses import dataclass, field

from lightning_distrain.comm.stopwatch import Stopwatch

SAMPLING_STEPS = 25
"""Memory and norms are read once in so many steps."""
STATS_BYTES = 320


@dataclass
class Traffic:
    """What this worker has communicated."""

    collectives: int = 0
    bytes_sent: int = 0
    """Payload that left this worker, as the ring algorithms send it. TCP's own headers are not counted."""
    seconds_waited: float = 0.0
    """Time blocked in collectives. Transfers that were hidden behind other work add nothing."""


@dataclass
class StatsSlots:
    """A worker's figures ride on the messages that it sends anyway, so that metrics need no collective."""

    own: bytes = bytes(STATS_BYTES)
    received: dict[int, bytes] = field(default_factory=dict)
    """The latest by rank, with this worker's of the same time."""


@dataclass
class Instruments:
    stopwatch: Stopwatch
    traffic: Traffic = field(default_factory=Traffic)
    all_stats: StatsSlots = field(default_factory=StatsSlots)
    bytes_within_hosts: int = 0
    """The part of the traffic that the hierarchical strategy keeps off the link."""
