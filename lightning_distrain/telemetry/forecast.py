"""Predicts step times under other settings and on other clusters, from the cost model and one profile."""

import math
from dataclasses import dataclass
from typing import Any

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import as_number, parse_count, parse_positive
from lightning_distrain.telemetry.costs import Cluster, Setting, Workload, gentlest
from lightning_distrain.telemetry.overrides import as_overrides, for_a_shell, settings_for

MAX_WORKERS = 1024
MAX_GIGABITS = 100
USUAL_LATENCY_MS = 0.05
_BYTES_PER_GIGABIT = 1e9 / 8


@dataclass(frozen=True, kw_only=True)
class Projection:
    """A job's figures on another cluster, computed from a profile and not measured. Workers keep their batch size."""

    workers: int
    hosts: int
    gigabits: float
    step_seconds: float
    efficiency: float
    samples_per_second: float
    link_bytes_per_step: float
    """The bytes that each host sends per step."""
    tuned_setting: str
    """The setting that ``auto_tune`` would choose on that cluster."""
    tuned_overrides: tuple[str, ...]
    tuned_step_seconds: float

    def __str__(self) -> str:
        text = (
            f"Projection, not a measurement: with {self.workers} worker{'s' * (self.workers > 1)} on {self.hosts} "
            f"host{'s' * (self.hosts > 1)} at {self.gigabits:.3g} Gbit/s, "
            f"a step takes {1000 * self.step_seconds:,.1f} ms (efficiency {self.efficiency:.0%}, "
            f"{self.samples_per_second:,.0f} samples/s)."
        )
        tuned = f"\nWith {self.tuned_setting}: {1000 * self.tuned_step_seconds:,.1f} ms. "
        return text + (tuned + for_a_shell(self.tuned_overrides) if self.tuned_overrides else "")


@dataclass(frozen=True, kw_only=True)
class Forecast:
    config: DistributedConfig
    workload: Workload
    cluster: Cluster
    setting: Setting
    choices: list[Setting]
    samples: float
    """The number of samples in one worker's step."""
    lag: float
    """The mean worker's wait for one that is always slower."""
    jitter: float
    """The mean worker's wait for whichever worker happens to be slower in a step."""
    unexplained: float
    """The communication time that the cost model does not explain. It is assumed to stay the same."""

    def step_seconds(self, setting: Setting, cluster: Cluster) -> float:
        if cluster.workers == 1:
            return self.workload.seconds
        # The delay of the slowest of n grows as sqrt(log n). Over a period, a worker's fast and slow steps cancel.
        spread = math.log(cluster.workers) / math.log(max(2, self.cluster.workers))
        jitter = self.jitter * math.sqrt(spread * self.setting.period / setting.period)
        added = setting.added_seconds(self.workload, cluster)
        return self.workload.seconds + self.lag + jitter + self.unexplained + added

    def project(self, workers: Any, gigabits: Any, workers_per_host: Any, latency_ms: Any) -> Projection:
        measured = self.cluster
        workers = measured.workers if workers is None else parse_count("workers", workers, maximum=MAX_WORKERS)
        hosts = math.ceil(workers * measured.hosts / measured.workers)
        if workers_per_host is not None:
            hosts, rest = divmod(workers, min(workers, parse_count("workers_per_host", workers_per_host)))
            if rest:
                raise ConfigurationError(f"workers={workers} is no multiple of workers_per_host={workers_per_host}.")
        if gigabits is None and measured.workers == 1 < workers:
            raise ConfigurationError("One worker has measured no link, so the projection needs gigabits.")
        if not 0 <= (latency := -1 if as_number(latency_ms) is None else float(latency_ms)) < math.inf:
            raise ConfigurationError(f"latency_ms must be a finite number, 0 or more, got {latency_ms!r}.")
        rate = measured.bytes_per_second
        if gigabits is not None:
            rate = parse_positive("gigabits", gigabits, MAX_GIGABITS) * _BYTES_PER_GIGABIT
        # The usual latency of the hops that the profile has seen is in its figures already.
        delay = max(0.0, latency - USUAL_LATENCY_MS * (measured.hosts - 1) / max(1, hosts - 1)) / 1000
        delay = max(delay, measured.latency) if latency == USUAL_LATENCY_MS else delay
        cluster = Cluster(workers, hosts if hosts > 1 else workers, rate, delay * (hosts > 1))
        tuned = self.setting if workers == 1 else gentlest(self.choices, self.workload, cluster)
        seconds = self.step_seconds(self.setting, cluster)
        is_same = str(tuned) == str(self.setting)
        return Projection(
            workers=workers,
            hosts=hosts,
            gigabits=rate / _BYTES_PER_GIGABIT,
            step_seconds=seconds,
            efficiency=self.workload.seconds / seconds,
            samples_per_second=workers * self.samples / seconds,
            link_bytes_per_step=self.setting.link_bytes(workers, cluster.hosts) / self.setting.period,
            tuned_setting=str(tuned),
            tuned_overrides=() if is_same else as_overrides(self.config, settings_for(tuned, self.config)),
            tuned_step_seconds=self.step_seconds(tuned, cluster),
        )
