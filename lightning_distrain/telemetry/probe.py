"""Measures the link, with all-reduces of growing size."""

import math
from functools import partial

import torch

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.telemetry.codecs import seconds_of
from lightning_distrain.telemetry.costs import Cluster

_LABEL = "auto_tune's measurement of the link"
_BARRIERS = 4
_FIRST_BYTES = 1 << 16
_FEWEST_BYTES = 1 << 20
_MOST_BYTES = 1 << 26
_LONG_ENOUGH_SECONDS = 0.05


def measure_link(comm: Communicator, model_bytes: float) -> Cluster:
    """Measure the link's rate and latency. Every worker must call it, and all get the same result."""
    workers = comm.world_size
    if workers == 1:
        return Cluster(1, 1, math.inf)
    hosts = len(comm.hosts())

    def fastest(size: int) -> float:
        tensor = torch.zeros(size // 4, dtype=torch.float32, device=comm.device)
        call = partial(comm.all_reduce, _LABEL, tensor, "sum")
        # Take the shortest time: the worker that came last did not wait for any other.
        return float(min(comm.all_gather_object(_LABEL, min(seconds_of(call, comm.device) for _ in range(2)))))

    # Workers that are in step may take turns at waiting, so only several messages in a row show the latency.
    own = sum(seconds_of(partial(comm.barrier, _LABEL), comm.device) for _ in range(_BARRIERS))
    latency = min(comm.all_gather_object(_LABEL, own)) / _BARRIERS
    size, largest = _FIRST_BYTES, int(min(max(model_bytes, _FEWEST_BYTES), _MOST_BYTES))
    while (seconds := fastest(size)) < (empty := 2 * latency) + _LONG_ENOUGH_SECONDS and size < largest:
        size = min(4 * size, largest)
    sent = 2 * size * (workers - 1) / workers
    rate = sent / max(seconds - empty, seconds / 2)
    return Cluster(
        workers, hosts if hosts > 1 else workers, rate, latency, is_one_host=not comm.job.placement.spans_hosts
    )
