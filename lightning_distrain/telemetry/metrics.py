"""``TrainingMetrics``: what ``get_metrics()`` returns."""

from dataclasses import dataclass, fields
from typing import Any

from lightning_distrain.telemetry.meter import Meter
from lightning_distrain.telemetry.worker_stats import WorkerStats

_MOST_LOGGED_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class WorkerMetrics:
    rank: int
    host: str
    memory_bytes: int
    utilization: float
    """The share of its step time in which it computes."""
    samples_per_second: float


@dataclass(frozen=True, kw_only=True)
class TrainingMetrics:
    """Since this worker began to train. The five parts of the time add up to ``total_step_seconds``."""

    steps: int = 0
    total_step_seconds: float = 0.0
    mean_step_seconds: float = 0.0
    recent_step_seconds: float = 0.0
    samples_per_second: float = 0.0
    data_seconds: float = 0.0
    compute_seconds: float = 0.0
    encoding_seconds: float = 0.0
    transfer_seconds: float = 0.0
    waiting_seconds: float = 0.0
    hidden_share: float | None = None
    bytes_raw: int = 0
    bytes_sent: int = 0
    grad_norm_before: float | None = None
    grad_norm_after: float | None = None
    residual_norm: float = 0.0
    learning_rate: float | None = None
    load_balance: float = 1.0
    mean_staleness: float = 0.0
    failures: int = 0
    recovery_seconds: float = 0.0
    workers: tuple[WorkerMetrics, ...] = ()

    def as_dict(self) -> dict[str, float]:
        """Flat, for a logger: without what is None, and with single workers only in a small job."""
        flat = {each.name: getattr(self, each.name) for each in fields(self)} | {"workers": len(self.workers)}
        if self.workers:
            flat["max_memory_bytes"] = max(worker.memory_bytes for worker in self.workers)
            flat["min_utilization"] = min(worker.utilization for worker in self.workers)
        for worker in self.workers if len(self.workers) <= _MOST_LOGGED_WORKERS else ():
            flat[f"worker_{worker.rank}/memory_bytes"] = worker.memory_bytes
            flat[f"worker_{worker.rank}/utilization"] = worker.utilization
        return {name: float(value) for name, value in flat.items() if value is not None}


def read_metrics(meter: Meter, rank: int, **others: Any) -> TrainingMetrics:
    """``others`` are the figures that are no matter of time."""
    own = meter.totals
    all_stats = {number: stats for number, stats in meter.all_stats.items() if stats.token != meter.token} | {
        rank: meter.own_stats
    }
    workers = tuple(_worker(number, all_stats[number]) for number in sorted(all_stats))
    loads = [stats.totals.per_step().work for stats in all_stats.values() if stats.totals.steps]
    # The latest steps, of which the others have not told yet, are taken to be like the earlier ones.
    told = meter.waiting_seconds + meter.transfer_seconds
    waiting = own.blocked * meter.waiting_seconds / told if told else 0.0
    has_travelled = meter.travel_seconds > 0 and len(all_stats) > 1
    return TrainingMetrics(
        steps=int(own.steps),
        total_step_seconds=own.seconds,
        mean_step_seconds=own.per_step().seconds,
        recent_step_seconds=meter.recent_step.seconds,
        samples_per_second=sum(worker.samples_per_second for worker in workers),
        data_seconds=own.data,
        compute_seconds=own.compute,
        encoding_seconds=own.encoding,
        transfer_seconds=own.blocked - waiting,
        waiting_seconds=waiting,
        hidden_share=max(0.0, 1 - meter.transfer_seconds / meter.travel_seconds) if has_travelled else None,
        load_balance=sum(loads) / len(loads) / max(loads) if any(loads) else 1.0,
        workers=workers,
        **others,
    )


def _worker(rank: int, stats: WorkerStats) -> WorkerMetrics:
    seconds = stats.totals.seconds or 1.0
    return WorkerMetrics(
        rank=rank,
        host=stats.host,
        memory_bytes=int(stats.memory_bytes),
        utilization=stats.totals.compute / seconds,
        samples_per_second=stats.totals.samples / seconds,
    )
