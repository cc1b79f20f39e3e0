"""Turns a profile into a report: where a step's time goes, and what costs the most."""

import math
from dataclasses import replace
from statistics import fmean, median

from lightning_distrain.telemetry.advice import recommend
from lightning_distrain.telemetry.costs import Cluster
from lightning_distrain.telemetry.findings import Bottleneck, Kind, StepTimes, TrendPoint, WorkerProfile
from lightning_distrain.telemetry.forecast import Forecast
from lightning_distrain.telemetry.profile import Profile, Stretch
from lightning_distrain.telemetry.report import ProfilingReport
from lightning_distrain.telemetry.situation import Situation
from lightning_distrain.telemetry.trace import Timeline
from lightning_distrain.telemetry.worker_stats import Totals, WorkerStats

_LISTED_SHARE = 0.05
_CAUSE_SHARE = 0.2
_SLOWER = 1.15
_NEARBY_SECONDS = 0.005
_MOST_UNEXPLAINED = 0.1


def diagnose(profile: Profile, situation: Situation, own: Timeline) -> ProfilingReport:
    timelines = [own, *(Timeline(rank, host, list(spans)) for rank, host, spans in profile.timelines.values())]
    overall, by_rank, all_stats = profile.overall, profile.by_rank, profile.all_stats
    if not by_rank:
        return ProfilingReport(_timelines=timelines)
    steps = {rank: totals.per_step() for rank, totals in by_rank.items()}
    step, times = overall.totals.per_step(), _times_of(overall)
    forecast = _forecast(overall, steps, all_stats, situation)
    bottlenecks = _bottlenecks(times, steps, all_stats, forecast)
    causes = [each for each in bottlenecks if each.kind != "compute" and each.share >= _CAUSE_SHARE]
    has_link = len(steps) > 1 and overall.travel > 0
    return ProfilingReport(
        steps=round(overall.totals.steps),
        setting=str(forecast.setting),
        step_seconds=times.total,
        times=times,
        efficiency=step.work / times.total,
        samples_per_second=sum(each.samples / each.seconds for each in steps.values()),
        hidden_share=max(0.0, 1 - overall.transfer / overall.travel) if has_link else None,
        link_gigabits=8e-9 * forecast.cluster.bytes_per_second if has_link else None,
        workers=tuple(_worker(rank, steps[rank], all_stats[rank], times.transfer) for rank in steps),
        trend=tuple(map(_trend_point, profile.trend)),
        bottlenecks=tuple(bottlenecks),
        cause=causes[0] if causes else None,
        recommendations=tuple(recommend(causes, times.total, list(steps.values()), forecast, situation)),
        _forecast=forecast,
        _timelines=timelines,
    )


def _split(step: Totals, transfer: float) -> StepTimes:
    transfer = min(transfer, step.blocked)
    waiting = step.blocked - transfer
    return StepTimes(data=step.data, compute=step.compute, encoding=step.encoding, transfer=transfer, waiting=waiting)


def _times_of(stretch: Stretch) -> StepTimes:
    return _split(stretch.totals.per_step(), stretch.transfer / stretch.totals.steps)


def _worker(rank: int, step: Totals, stats: WorkerStats, transfer: float) -> WorkerProfile:
    return WorkerProfile(
        rank=rank,
        host=stats.host,
        times=_split(step, transfer),
        samples_per_second=step.samples / step.seconds,
        memory_bytes=int(stats.memory_bytes),
        utilization=step.compute / step.seconds,
    )


def _trend_point(stretch: Stretch) -> TrendPoint:
    rate = stretch.workers * stretch.totals.samples / stretch.totals.seconds
    return TrendPoint(
        step=stretch.last_step, workers=stretch.workers, times=_times_of(stretch), samples_per_second=rate
    )


def _forecast(
    overall: Stretch, steps: dict[int, Totals], all_stats: dict[int, WorkerStats], situation: Situation
) -> Forecast:
    step, times, workers = overall.totals.per_step(), _times_of(overall), len(steps)
    hosts = len({stats.node_rank for stats in all_stats.values()})
    hosts = hosts if hosts > 1 else workers
    setting, workload = situation.setting(step, workers, hosts), situation.workload(step)
    sent = setting.link_bytes(workers, hosts) / setting.period * overall.totals.steps
    cluster = Cluster(workers, hosts, math.inf, situation.round_trip / 2)
    delay = setting.delay_seconds(cluster) / setting.period * overall.totals.steps
    if sent and overall.travel:
        cluster = replace(cluster, bytes_per_second=sent / max(overall.travel - delay, overall.travel / 4))
    lag = min(times.waiting, max(each.work for each in steps.values()) - fmean(each.work for each in steps.values()))
    beyond = times.encoding + times.transfer - setting.added_seconds(workload, cluster)
    return Forecast(
        config=situation.config,
        workload=workload,
        cluster=cluster,
        setting=setting,
        choices=situation.choices(setting),
        samples=step.samples,
        lag=lag,
        jitter=times.waiting - lag,
        unexplained=min(max(0.0, beyond), _MOST_UNEXPLAINED * step.work),
    )


def _bottlenecks(
    times: StepTimes, steps: dict[int, Totals], all_stats: dict[int, WorkerStats], forecast: Forecast
) -> list[Bottleneck]:
    """List the parts of a typical worker's step, the costliest first. A slow worker's extra time is listed apart."""
    slowest = max(steps, key=lambda rank: steps[rank].work)
    others = [step for rank, step in steps.items() if rank != slowest] or [steps[slowest]]
    is_slow = forecast.lag > 0 and steps[slowest].work > _SLOWER * median(each.work for each in others)
    typical = others if is_slow else list(steps.values())
    data, compute = (median(getattr(each, part) for each in typical) for part in ("data", "compute"))
    short = max(steps, key=lambda rank: steps[rank].stalled)
    stalled = steps[short].stalled
    waiting = forecast.jitter if is_slow else times.waiting

    link = (
        f"{1000 * times.transfer:,.1f} ms of transfer that nothing hides, {1000 * times.encoding:,.1f} ms of encoding"
    )
    delay, round_trip = forecast.setting.delay_seconds(forecast.cluster), 2 * forecast.cluster.latency
    is_delay = round_trip > _NEARBY_SECONDS and 2 * delay / forecast.setting.period > times.transfer + waiting
    cause = f"; the cause is delay, as a round trip between the hosts takes {1000 * round_trip:,.0f} ms" * is_delay
    parts: list[tuple[Kind, float, str, int | None]] = [
        (
            "communication",
            times.transfer + times.encoding + waiting,
            f"{link}, {1000 * waiting:,.1f} ms of waiting{cause}",
            None,
        ),
        ("compute", compute - median(each.stalled for each in typical), "forward, backward and the optimizer", None),
        ("data", data, "waiting for the next batch", None),
        ("memory", stalled, f"worker {short} on {all_stats[short].host} is short of memory, and stalls", short),
    ]
    if is_slow:
        own = steps[slowest]
        part = "its loader" if own.data - data > own.compute - compute else "its compute"
        detail = (
            f"worker {slowest} on {all_stats[slowest].host} takes {own.work / (data + compute):.1f} times as long as "
            f"the others, because of {part}"
        )
        lost = min(own.work - own.stalled - data - compute, median(each.blocked for each in others))
        parts.append(("slow_worker", lost, detail, slowest))
    return [
        Bottleneck(kind=kind, seconds=seconds, share=seconds / times.total, detail=detail, worker=worker)
        for kind, seconds, detail, worker in sorted(parts, key=lambda part: -part[1])
        if seconds >= _LISTED_SHARE * times.total
    ]
