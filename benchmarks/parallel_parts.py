"""The measurements of ``benchmarks.parallel``. Runs in a worker."""

import gc
import itertools
import random
import resource
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.methods import Job, Meter, loss_of, rate_at
from lightning_distrain import DistributedDataParallel
from lightning_distrain.app.text import ByteTransformer
from lightning_distrain.model_parallel.sharded import default_blocks

LARGE = {"layers": 14, "width": 768, "heads": 12, "context": 64}
_LARGE_BATCH = 4
SETTINGS: dict[str, dict[str, Any]] = {
    "data": {},
    "sharded": {"parallelism": "sharded"},
    "sharded_gloo": {"parallelism": "sharded", "shared_memory": False},
    "hybrid": {"parallelism": "hybrid"},
    "hybrid_compressed": {"parallelism": "hybrid", "gradient_compression": True},
    "hybrid_local": {"parallelism": "hybrid", "gradient_compression": True, "sync_frequency": 10},
}
_STOCK_MESHES = {"fully_shard": (4,), "hsdp": (2, 2)}


class Run:
    """One loop for all methods. torch's own sharding gets the same blocks as ours."""

    def __init__(self, method: str, module: Any, batches: Iterator[Any], total_steps: int = 600) -> None:
        self.module, self.model, self._batches = module, module, batches
        if method in _STOCK_MESHES:
            shape = _STOCK_MESHES[method]
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
            for block in [*default_blocks(module), module]:
                fully_shard(block, mesh=mesh)
        elif method == "ddp":
            self.model = nn.parallel.DistributedDataParallel(module)
        else:
            self.model = DistributedDataParallel(module, SETTINGS[method])
        self._optimizer = module.make_optimizer()
        if method in SETTINGS:
            self.model.setup_optimizer(self._optimizer)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, lambda step: rate_at(step, total_steps))

    def measure(self, steps: int) -> tuple[float, float]:
        """Seconds and bytes for each step."""
        meter = Meter()
        for inputs, targets in itertools.islice(self._batches, steps):
            loss_of(self.model(inputs), targets).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._schedule.step()
        return meter.read(steps)


def _large(method: str) -> Run:
    torch.manual_seed(0)
    text = torch.randint(256, (_LARGE_BATCH, LARGE["context"]))
    return Run(method, ByteTransformer(**LARGE), itertools.repeat((text, text)))


def _of_job(method: str, job: Job, steps: int) -> Run:
    torch.manual_seed(0)
    return Run(method, job.model(), itertools.chain.from_iterable(map(job.loader, itertools.count())), steps)


def in_turns(runs: dict[str, Any], rounds: int, steps: int) -> dict[str, list[tuple[float, float]]]:
    for run in runs.values():
        run.measure(2)
    gc.collect()
    gc.freeze()
    results: dict[str, list[tuple[float, float]]] = {method: [] for method in runs}
    for index in range(rounds):
        for method in random.Random(index).sample(list(runs), len(runs)):
            results[method].append(runs[method].measure(steps))
    return results


def measure_peak(method: str) -> dict[str, float]:
    """The largest worker's peak resident size, from before the model is built, above its size then."""
    idle, run = psutil.Process().memory_info().rss, _large(method)
    run.measure(3)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024.0 - idle)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"bytes": float(peak), "parameters": sum(each.numel() for each in run.module.parameters())}


def measure_large(methods: list[str], rounds: int) -> dict[str, list[tuple[float, float]]]:
    return in_turns({method: _large(method) for method in methods}, rounds, steps=1)


def measure_hybrid(job: Job, methods: list[str], rounds: int) -> dict[str, list[tuple[float, float]]]:
    return in_turns({method: _of_job(method, job, 600) for method in methods}, rounds, steps=10)


def measure_hybrid_quality(job: Job, methods: list[str], steps: int) -> dict[str, float]:
    results = {}
    for method in methods:
        run = _of_job(method, job, steps)
        run.measure(steps)
        if method in SETTINGS:
            run.model.sync_parameters()
        with torch.no_grad():
            pairs = [(run.module.eval()(inputs), targets) for inputs, targets in job.data.val_dataloader()]
        results[method] = float(loss_of(*(torch.cat(parts) for parts in zip(*pairs, strict=True))))
    return results


PARTS: dict[str, Callable[..., object]] = {
    "peak": measure_peak,
    "large": measure_large,
    "hybrid": measure_hybrid,
    "hybrid_quality": measure_hybrid_quality,
}
