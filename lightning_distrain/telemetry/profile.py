"""Collects the figures of a run while it is profiled, in bounded memory."""

from collections import deque
from dataclasses import dataclass, field
from functools import reduce

from lightning_distrain.comm.stopwatch import Span
from lightning_distrain.telemetry.meter import Meter, Round
from lightning_distrain.telemetry.worker_stats import Totals, WorkerStats, unpack_timeline

WARM_UP_STEPS = 2
_MOST_TREND_POINTS = 128
_KEPT_SPANS = 100_000
_FEWEST_SPANS = 64


@dataclass
class Stretch:
    """The mean worker's totals over consecutive rounds."""

    last_step: int = 0
    totals: Totals = field(default_factory=Totals)
    transfer: float = 0.0
    travel: float = 0.0
    workers: int = 0

    def add(self, other: "Stretch") -> "Stretch":
        self.last_step, self.workers, self.totals = other.last_step, other.workers, self.totals.plus(other.totals)
        self.transfer += other.transfer
        self.travel += other.travel
        return self


class Profile:
    """The figures since the workers or the settings last changed, and a trend and timelines that go further back."""

    def __init__(self, meter: Meter) -> None:
        self.overall = Stretch()
        self.by_rank: dict[int, Totals] = {}
        self.all_stats: dict[int, WorkerStats] = {}
        self.trend: list[Stretch] = []
        self.timelines: dict[int, tuple[int, str, deque[Span]]] = {}
        """Each other worker's rank, host and spans, by its token."""
        self._meter = meter
        self._steps_per_point = 1.0
        self._first_step = max(WARM_UP_STEPS, meter.totals.steps)
        self._is_provisional = True
        meter.on_round = self._take_round

    def start_afresh(self) -> None:
        self._first_step = self._meter.totals.steps + WARM_UP_STEPS

    def _take_round(self, latest: Round) -> None:
        own = next(rank for rank, stats in latest.all_stats.items() if stats.token == self._meter.token)
        if self.all_stats and [stats.token for stats in self.all_stats.values()] != [
            c.token for c in latest.all_stats.values()
        ]:
            self.start_afresh()
        # Warm-up steps count only until later steps replace them.
        is_early = latest.all_stats[own].totals.steps - latest.totals[own].steps < self._first_step
        if is_early or self._is_provisional:
            self.overall, self.by_rank = Stretch(), {}
        self._is_provisional, self.all_stats = is_early, latest.all_stats

        count = len(latest.totals)
        mean = Totals(*(value / count for value in reduce(Totals.plus, latest.totals.values())))
        last_step = int(latest.all_stats[own].totals.steps)
        stretch = Stretch(last_step, mean, latest.transfer * mean.steps, latest.travel * mean.steps, count)
        self.overall.add(stretch)
        for rank, totals in latest.totals.items():
            self.by_rank[rank] = self.by_rank.get(rank, Totals()).plus(totals)
        self._extend_trend(stretch)
        self._extend_timelines({rank: stats for rank, stats in latest.all_stats.items() if rank != own})

    def _extend_trend(self, stretch: Stretch) -> None:
        if self.trend and self.trend[-1].totals.steps < self._steps_per_point:
            self.trend[-1].add(stretch)
            return
        if len(self.trend) == _MOST_TREND_POINTS:
            self.trend = [first.add(second) for first, second in zip(self.trend[::2], self.trend[1::2], strict=True)]
            self._steps_per_point = self.trend[-1].totals.steps
        self.trend.append(stretch)

    def _extend_timelines(self, all_stats: dict[int, WorkerStats]) -> None:
        for rank, stats in all_stats.items():
            room = max(_FEWEST_SPANS, _KEPT_SPANS // (4 * len(all_stats)))
            spans = self.timelines.pop(stats.token)[2] if stats.token in self.timelines else deque[Span](maxlen=room)
            spans.extend(unpack_timeline(stats.timeline, after=spans[-1].end if spans else 0.0))
            self.timelines[stats.token] = rank, stats.host, spans
        while len(self.timelines) > 2 * len(all_stats) + 2:
            del self.timelines[next(iter(self.timelines))]
