"""Measurements apart from the reference jobs: a codec, one collective, and models of growing size. Runs in a worker."""

import resource
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.catalogue import SETTINGS
from benchmarks.methods import UNTIMED_STEPS, Meter, wrap
from benchmarks.parallel_parts import in_turns
from lightning_distrain import Compressor, DistributedConfig, ParallelExecutor
from lightning_distrain.config import compressor_for


def measure_codecs(methods: list[str], device: str = "cpu") -> dict[str, float]:
    """8.4 M floats, decoded into a tensor that exists already, as the copy is."""
    tensor, total = torch.randn(2048, 4096, device=device), torch.zeros(2048, 4096, device=device)

    def round_trip(compressor: Compressor | None) -> None:
        assert compressor is not None
        compressor.add_decoded(compressor.encode(tensor), total, 1.0)

    calls = {method: partial(round_trip, compressor_for(DistributedConfig(**SETTINGS[method]))) for method in methods}
    return interleaved({"copy": partial(total.copy_, tensor), **calls}, rounds=15, repeats=2 if device == "cpu" else 20)


def measure_transport(megabytes: list[int]) -> dict[int, dict[str, float]]:
    executor = ParallelExecutor({"shared_memory": True})

    def compare(tensor: Tensor) -> dict[str, float]:
        calls = {"gloo": partial(dist.all_reduce, tensor), "distrain": partial(executor.all_reduce, tensor)}
        return interleaved(calls, rounds=30, repeats=10)

    return {size: compare(torch.zeros(size * 250_000)) for size in megabytes}


def measure_size(method: str, width: int) -> dict[str, float]:
    """Six square layers with plain SGD. It needs a process of its own, as a peak cannot be reset."""
    _small_step(method)
    idle = psutil.Process().memory_info().rss
    module = nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))
    times = _train(method, module, torch.randn(8, width), steps=max(4, 10_000 // width))
    return {
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "seconds": median(times),
        "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle,
    }


def measure_tensors(methods: list[str], rounds: int) -> dict[str, list[tuple[float, float]]]:
    """5,000 small tensors, the weights and biases of layers of width 32, under plain SGD."""
    return in_turns({method: _ManyTensors(method) for method in methods}, rounds, steps=2)


class _ManyTensors(nn.Module):
    def __init__(self, method: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(2500))
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)
        self._parts = wrap(method, self, optimizer), optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([layer(inputs) for layer in self.layers]).square().mean()

    def measure(self, steps: int) -> tuple[float, float]:
        (model, optimizer), meter = self._parts, Meter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 32)).backward()
            optimizer.step()
        return meter.read(steps)


def _small_step(method: str) -> None:
    """Loads the code, so that it does not count as the model's memory."""
    _train(method, nn.Linear(64, 64), torch.randn(8, 64), steps=0)


def _train(method: str, module: nn.Module, inputs: Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    model, times = wrap(method, module, optimizer), []
    for _ in range(UNTIMED_STEPS + steps):
        meter = Meter()
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        times.append(meter.read(1)[0])
    return times[UNTIMED_STEPS:]


def interleaved(calls: Mapping[str, Callable[[], object]], rounds: int, repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = _when_done()
            for _ in range(repeats):
                call()
            times[name].append((_when_done() - start) / repeats)
    return {name: median(seconds) for name, seconds in times.items()}


def _when_done() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
