"""Adds up this worker's step times, and reads the other workers' from the stats that they send."""

import secrets
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.instruments import SAMPLING_STEPS
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.telemetry.resources import Stalls, memory_in_use
from lightning_distrain.telemetry.worker_stats import Totals, WorkerStats, pack_timeline

_RECENT_STEPS = 20


class Round(NamedTuple):
    """What each worker did between two of the stats that it sent, by rank."""

    all_stats: dict[int, WorkerStats]
    totals: dict[int, Totals]

    @property
    def transfer(self) -> float:
        """The transfer time per step: the least time that any worker was blocked, as it waited only for the link."""
        return min(each.blocked / each.steps for each in self.totals.values())

    @property
    def travel(self) -> float:
        return min(each.travel / each.steps for each in self.totals.values())


class Meter:
    """Measures this worker's steps and collects all workers' stats. Its memory does not grow with the steps."""

    def __init__(self, comm: Communicator) -> None:
        self.totals = Totals()
        self.recent: deque[Totals] = deque([self.totals], maxlen=_RECENT_STEPS + 1)
        """``totals`` after each of the latest steps."""
        self.all_stats: dict[int, WorkerStats] = {}
        self.transfer_seconds = self.travel_seconds = self.waiting_seconds = 0.0
        """Sums over the steps that all workers have reported."""
        self.on_round: Callable[[Round], None] | None = None
        """The function to call with each round. It is set only while profiling."""
        self.token = secrets.randbits(63) + 1
        self._comm, self._instruments = comm, comm.instruments
        self._stopwatch = comm.instruments.stopwatch
        self._stopwatch.enter(Phase.OUTSIDE)
        self._stopwatch.read(wait=True)
        self._stopwatch.spans.clear()
        self._host, self._memory = socket.gethostname(), memory_in_use(comm.device)
        self._stalls = Stalls(comm.device)
        self._origin = self._reading(0, 0, 0)
        self._steps = 0
        self._unread_stats: list[dict[int, bytes]] = []
        self._last_received: dict[int, bytes] = {}
        self._round_start: dict[int, WorkerStats] = {}
        self._publish()

    @property
    def own_stats(self) -> WorkerStats:
        node_rank, is_profiling = self._comm.job.placement.host_id, self.on_round is not None
        return WorkerStats(self.token, node_rank, is_profiling, self._host, self._memory, self.totals)

    @property
    def recent_step(self) -> Totals:
        return self.recent[-1].since(self.recent[0]).per_step()

    def enter(self, phase: Phase) -> None:
        self._stopwatch.enter(Phase.OUTSIDE if self._comm.job.is_detached else phase)

    def end_step(self, samples: int, payload_bytes: int) -> None:
        """Record the end of a step. ``samples`` and ``payload_bytes`` are totals since training began."""
        self._steps += 1
        self._stopwatch.lap(partial(self._take_step, self._steps, samples, payload_bytes))
        self._unread_stats.append(dict(self._instruments.all_stats.received))
        # Reading many at once costs little more than reading one, as the caches are cold after a step.
        if self._stopwatch.keeps_spans or len(self._unread_stats) >= SAMPLING_STEPS:
            self.read_stats()

    def catch_up(self) -> None:
        """Bring the figures up to date. This waits for this worker's GPU, but for no other worker."""
        self._stopwatch.read(wait=True)
        self.read_stats()

    def read_stats(self) -> None:
        unread, self._unread_stats = self._unread_stats, []
        for received in (*unread, dict(self._instruments.all_stats.received)):
            self._take_stats(received)

    def _take_stats(self, received: dict[int, bytes]) -> None:
        if received == self._last_received:
            return
        self._last_received = received
        all_stats = {rank: stats for rank in sorted(received) if (stats := WorkerStats.unpack(received[rank])).token}
        own = next((rank for rank, stats in all_stats.items() if stats.token == self.token), None)
        if own is None:
            return
        self.all_stats, start = all_stats, self._round_start
        if [stats.token for stats in all_stats.values()] != [stats.token for stats in start.values()]:
            self._round_start = all_stats
        elif all(stats.totals.steps > start[rank].totals.steps for rank, stats in all_stats.items()):
            self._round_start = all_stats
            self._take_round(
                Round(all_stats, {r: stats.totals.since(start[r].totals) for r, stats in all_stats.items()}), own
            )

    def _take_round(self, latest: Round, own_rank: int) -> None:
        own = latest.totals[own_rank]
        transfer = latest.transfer * own.steps
        self.transfer_seconds += transfer
        self.waiting_seconds += max(0.0, own.blocked - transfer)
        self.travel_seconds += latest.travel * own.steps
        if self.on_round is not None:
            self.on_round(latest)

    def _take_step(self, steps: int, samples: int, payload_bytes: int) -> None:
        totals = self._reading(steps, samples, payload_bytes).since(self._origin)
        if self._stopwatch.keeps_spans:
            self._stalls.note_step(totals.compute - self.totals.compute)
        self.totals = totals._replace(stalled=self._stalls.seconds) if self._stalls.seconds else totals
        self.recent.append(self.totals)
        if steps == 1 or steps % SAMPLING_STEPS == 0:
            self._memory = memory_in_use(self._comm.device)
        self._publish()

    def _reading(self, steps: int, samples: int, payload_bytes: int) -> Totals:
        _, data, compute, backward, encoding, blocked = self._stopwatch.seconds
        travel = self._stopwatch.travel_seconds
        return Totals(steps, samples, data, compute + backward, encoding, blocked, backward, 0, travel, payload_bytes)

    def _publish(self) -> None:
        stats, watch, all_stats = self.own_stats, self._stopwatch, self._instruments.all_stats
        # If any worker is profiling, all send their timelines.
        watch.keeps_spans = stats.is_profiling or any(map(WorkerStats.says_profiling, all_stats.received.values()))
        if watch.keeps_spans:
            stats = stats._replace(timeline=pack_timeline(watch.spans, self.recent_step.seconds))
        all_stats.own = stats.pack()
