"""The part of ``distrain status`` that only training knows. It runs in another thread, so it changes nothing."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from lightning_distrain.engine.observer import Observer
from lightning_distrain.replica.replica import Replica
from lightning_distrain.telemetry.worker_stats import WorkerStats


def describe_training(replica: Replica, observer: Observer) -> dict[str, Any]:
    logged = {name: each for name, each in dict(observer.logged()).items() if "loss" in str(name).lower()}
    losses = {name: float(each) for name, each in logged.items() if not isinstance(each, Tensor) or each.numel() == 1}
    return {
        "state": "starting" if not replica.job_step else "finishing" if replica.is_closed else "training",
        "step": int(replica.job_step),
        "step_seconds": round(observer.meter.recent_step.seconds, 4) or None,
        "losses": {name: each if math.isfinite(each) else str(each) for name, each in losses.items()},
        "setting": _setting(replica),
        "figures": _figures_by_host(replica, observer),
    }


def _setting(replica: Replica) -> str:
    config, updates = replica.in_force, list(replica.optimizer_steps.values())
    compressor = updates[0].group.averager.compressor if updates else None
    period = config.sync_frequency or 1
    parts = [
        "uncompressed" if compressor is None else repr(compressor),
        "every step" if period == 1 else f"every {period} steps",
        f"merged {config.local_steps.overlap} later" * (config.local_steps.overlap > 0),
        config.sync_strategy * (config.sync_strategy != "all_reduce"),
        "chosen by auto_tune" * replica.config.auto_tune,
    ]
    return ", ".join(filter(None, parts))


def _figures_by_host(replica: Replica, observer: Observer) -> dict[int, dict[str, float]]:
    """Return each host's means since its workers started. Its speed leaves out the time that it waited for others."""
    received = map(WorkerStats.unpack, list(replica.comm.instruments.all_stats.received.values()))
    own, hosts = observer.meter.own_stats, defaultdict(list)
    for stats in ({each.token: each for each in received} | {own.token: own}).values():
        if stats.totals.work:
            hosts[stats.node_rank].append(stats.totals)
    return {
        host: {
            "samples_per_second": round(sum(each.samples / each.work for each in totals), 2),
            "sent_bytes_per_second": round(sum(each.payload_bytes / each.seconds for each in totals)),
        }
        for host, totals in hosts.items()
    }
