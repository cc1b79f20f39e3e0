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
    """The share of the worker's step time that it spends computing."""
    samples_per_second: float


@dataclass(frozen=True, kw_only=True)
class TrainingMetrics:
    """The figures that ``get_metrics()`` returns, counted since this worker began to train.

    A step is an update with all of its micro-batches. The five times from ``data_seconds`` to ``waiting_seconds`` add
    up to ``total_step_seconds``.

    Args:
        steps: The number of steps.
        total_step_seconds: The time spent in steps, without validation and checkpoints.
        mean_step_seconds: The mean time of a step.
        recent_step_seconds: The mean time of the last 20 steps.
        samples_per_second: The throughput of the whole job.
        data_seconds: The time spent waiting for batches.
        compute_seconds: The time spent in forward, backward, the optimizer and the rest of your code.
        encoding_seconds: The time spent filling buckets, encoding and decoding.
        transfer_seconds: The time blocked in collectives, waiting for the link.
        waiting_seconds: The time blocked in collectives, waiting for other workers.
        hidden_share: The share of the time with a transfer under way that overlapped with work. None on one worker.
        bytes_raw: The bytes that a plain all-reduce of the gradients would have sent.
        bytes_sent: The bytes that were sent, without TCP's headers and what ``hierarchical`` keeps within a host.
        grad_norm_before: The norm of this worker's gradient, read in the first and every 25th update.
        grad_norm_after: The norm of the mean gradient before clipping, read in the same updates.
        residual_norm: The norm of what compression has held back on this worker.
        learning_rate: The rate that was applied to the first parameter group, with scaling and warm-up.
        load_balance: The mean worker's time for data and compute, divided by the slowest worker's.
        mean_staleness: The mean staleness of asynchronous pushes.
        failures: The number of workers that were lost.
        recovery_seconds: The time from the collectives that those losses interrupted until there were new groups.
        workers: Each worker's rank, host, memory, utilization and throughput, as of the last exchange.

    Example:
        >>> metrics = trainer.strategy.get_metrics()
        >>> print(f"{metrics.samples_per_second:.0f} samples/s, {metrics.bytes_sent / 1e6:.1f} MB sent")
    """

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
        """Return flat numbers for a logger, leaving out None. Each worker has its own entries, for up to 16 workers."""
        flat = {each.name: getattr(self, each.name) for each in fields(self)} | {"workers": len(self.workers)}
        if self.workers:
            flat["max_memory_bytes"] = max(worker.memory_bytes for worker in self.workers)
            flat["min_utilization"] = min(worker.utilization for worker in self.workers)
        for worker in self.workers if len(self.workers) <= _MOST_LOGGED_WORKERS else ():
            flat[f"worker_{worker.rank}/memory_bytes"] = worker.memory_bytes
            flat[f"worker_{worker.rank}/utilization"] = worker.utilization
        return {name: float(value) for name, value in flat.items() if value is not None}


def read_metrics(meter: Meter, rank: int, **others: Any) -> TrainingMetrics:
    """Build the metrics from the meter. ``others`` are the fields that the meter does not measure."""
    own = meter.totals
    all_stats = {number: stats for number, stats in meter.all_stats.items() if stats.token != meter.token} | {
        rank: meter.own_stats
    }
    workers = tuple(_worker(number, all_stats[number]) for number in sorted(all_stats))
    loads = [stats.totals.per_step().work for stats in all_stats.values() if stats.totals.steps]
    # Steps that the other workers have not reported yet are assumed to be like the earlier ones.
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
