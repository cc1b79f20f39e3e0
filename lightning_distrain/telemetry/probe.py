"""Measures the link, with all-reduces of growing size."""

import math
from functools import partial

import torch

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.telemetry.codecs import seconds_of
from lightning_distrain.telemetry.costs import Cluster

_LABEL = "auto_tune's measurement of the link"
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

    def fastest(size: int, trials: int) -> float:
        tensor = torch.zeros(size // 4, dtype=torch.float32, device=comm.device)
        call = partial(comm.all_reduce, _LABEL, tensor, "sum")
        # Take the shortest time: the worker that came last did not wait for any other.
        return float(min(comm.all_gather_object(_LABEL, min(seconds_of(call, comm.device) for _ in range(trials)))))

    # Each call is two collectives, one for its label and one for its data, so the latency is half of `empty`.
    empty, size = fastest(1 << 10, trials=5), _FIRST_BYTES
    largest = int(min(max(model_bytes, _FEWEST_BYTES), _MOST_BYTES))
    while (seconds := fastest(size, trials=2)) < empty + _LONG_ENOUGH_SECONDS and size < largest:
        size = min(4 * size, largest)
    sent = 2 * size * (workers - 1) / workers
    rate = sent / max(seconds - empty, seconds / 2)
    return Cluster(
        workers, hosts if hosts > 1 else workers, rate, empty / 2, is_one_host=not comm.job.placement.spans_hosts
    )
