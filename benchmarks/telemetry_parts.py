"""The measurements of ``benchmarks.telemetry``. Runs in a worker."""

import gc
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from statistics import harmonic_mean, median
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from benchmarks.hosts import INTERFACE, bytes_sent
from benchmarks.methods import Job, Loop, Meter, loss_of, on_first
from lightning_distrain import DistributedDataParallel, DistributedTrainer, ProfilingReport
from lightning_distrain.comm import stopwatch
from lightning_distrain.engine import observer
from lightning_distrain.gradients import group

_SCHEDULE_STEPS = 600
_TURN_STEPS = 8
_WARM_UP_STEPS = 4
_SAMPLE_DELAY = 0.02
_PARTS_OF_A_STEP = ("data", "compute", "encoding", "transfer", "waiting")
_INSTRUMENTS = [
    *((stopwatch._Timing, name) for name in ("__enter__", "__exit__")),
    *((stopwatch.Stopwatch, name) for name in ("enter", "timing", "poll", "note_flight")),
    (observer.Observer, "note_step"),
    (group, "total_norm"),
]


def measure_accuracy(job: Job, methods: list[str], steps: int) -> dict[str, dict[str, float]]:
    """The metrics beside the interface's counter and a clock of our own."""
    results = {}
    for method in methods:
        loop = Loop(method, job, seed=0, total_steps=_SCHEDULE_STEPS)
        dist.barrier()
        counter, start = bytes_sent(), time.perf_counter()
        loop.train(steps)
        seconds, metrics = time.perf_counter() - start, loop.model.get_metrics()
        dist.barrier()
        results[method] = {
            "counter": bytes_sent() - counter,
            "bytes": loop.model.get_metrics().bytes_sent,
            "clock": seconds / steps,
            "hidden": metrics.hidden_share,
            **{part: getattr(metrics, f"{part}_seconds") / steps for part in _PARTS_OF_A_STEP},
        }
        loop.agree()
    return results


class _SlowToRead(Subset[Any]):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        time.sleep(_SAMPLE_DELAY * len(indices))
        return super().__getitems__(indices)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]


def _profiled(
    job: Job, stage: str, settings: dict[str, Any], loaders: int, steps: int
) -> tuple[float, ProfilingReport]:
    """The time for one batch of each worker, by a clock of our own; and the report."""
    torch.manual_seed(0)
    module, plain = job.model(), job.data.train_dataloader()
    trainer = DistributedTrainer(module, module.make_optimizer(), settings)
    trainer.enable_profiling()
    count = (_WARM_UP_STEPS + steps) * plain.batch_size * dist.get_world_size()
    data = (_SlowToRead if stage == "slow loader" else Subset)(plain.dataset, range(count))
    loader = DataLoader(data, plain.batch_size, collate_fn=plain.collate_fn, num_workers=loaders)
    ends = []
    for inputs, targets in trainer.model.setup_dataloader(loader):
        repeats = 3 if stage == "slow worker" and dist.get_rank() == 1 else 1
        trainer.training_step(sum(loss_of(module(inputs), targets) for _ in range(repeats)) / repeats)
        ends.append(time.perf_counter())
    own = (ends[-1] - ends[_WARM_UP_STEPS - 1]) / (len(ends) - _WARM_UP_STEPS)
    seconds = harmonic_mean([float(each) for each in trainer.executor.all_gather(torch.tensor(own))])
    report = trainer.get_profiling_report()
    trainer.model._engine.close()
    return seconds, report


def measure_stage(job: Job, stage: str, steps: int, folder: str | None) -> dict[str, Any]:
    """Profiles a run, then repeats it with the first recommendation."""
    seconds, report = _profiled(job, stage, {}, 0, steps)
    if folder is not None and dist.get_rank() == 0:
        report.save(f"{folder}/{stage}")
    result = {"seconds": seconds, "cause": report.cause and asdict(report.cause), "applied": None}
    first = on_first([asdict(each) for each in report.recommendations[:1]])
    for advice in first:
        loaders = sum(int(each.partition("=")[2]) for each in advice["overrides"] if each.startswith("data."))
        result |= {"advice": advice, "applied": _profiled(job, stage, advice["settings"], loaders, steps)[0]}
    return result


def measure_projection(job: Job, settings: list[dict[str, Any]], rates: list[int], steps: int) -> list[dict[str, Any]]:
    """Profiles at the first rate (Mbit/s), and runs at each of the others."""
    rows = []
    for each in settings:
        _set_rate(rates[0])
        _, report = _profiled(job, "healthy", each, 0, steps)
        for rate in rates[1:]:
            _set_rate(rate)
            seconds, projected = _profiled(job, "healthy", each, 0, steps)[0], report.project(gigabits=rate / 1000)
            rows.append({"setting": report.setting, "rate": rate, "projected": projected.step_seconds, "real": seconds})
    return rows


@contextmanager
def _instruments_replaced(make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name in _INSTRUMENTS:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, make(getattr(owner, name)))
        yield


def seconds_inside(train: Callable[[], object], get_metrics: Callable[[], Any]) -> float:
    """That the instruments take in 50 steps, by a timer around each. Trainer reads the metrics once in that time."""
    spent, is_inside = 0.0, False

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            nonlocal spent, is_inside
            if is_inside:
                return function(*args)
            is_inside, start = True, time.perf_counter()
            result = function(*args)
            end, is_inside = time.perf_counter(), False
            spent += end - start
            return result

        return call

    with _instruments_replaced(timed):
        train()
        timed(lambda: get_metrics().as_dict())()
    return spent


def _doing_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    result = nullcontext() if function.__name__ == "timing" else None
    return lambda *_: result


def measure_cost(job: Job, rounds: int) -> dict[str, Any]:
    """The time inside the instruments; and turns with and without them."""
    loops = {name: Loop("distrain_compressed", job, 0, 100 * rounds) for name in ("metrics", "profiling")}
    loops["profiling"].model.enable_profiling()
    results: dict[str, Any] = {}
    steps = 10
    for name, loop in loops.items():
        loop.train(steps)
        meter = Meter()
        inside = seconds_inside(partial(loop.train, 50), loop.model.get_metrics)
        results[name] = {"step": meter.read(50)[0], "inside": inside / 50, "ratios": []}
    gc.collect()
    gc.freeze()
    for index in range(rounds):
        name = list(loops)[index % 2]
        seconds = {}
        for is_on in random.Random(index).sample([True, False], 2):
            with ExitStack() if is_on else _instruments_replaced(_doing_nothing):
                seconds[is_on] = loops[name].measure(steps)[0]
        results[name]["ratios"].append(seconds[True] / seconds[False])
    return results


def measure_memory(steps: int) -> list[tuple[int, int]]:
    """The resident size after each fifth of so many empty steps, which are profiled."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model.enable_profiling()
    observer, sizes = model._engine.observer, []
    for step in range(1, steps + 1):
        observer.note_forward()
        model.executor.barrier()
        observer.note_step(model._engine.replica.groups[0])
        if step % (steps // 5) == 0:
            sizes.append((model.get_metrics().steps, psutil.Process().memory_info().rss))
    return sizes


def measure_retuning(job: Job, rates: list[int], most_seconds: float) -> list[dict[str, Any]]:
    """Changes the link's rate (Mbit/s) under a running job, and waits for another choice."""
    loop, rows = Loop("auto_tune", job, 0, 100_000), []
    tuning = loop.model._engine.tuning
    for rate in rates:
        _set_rate(rate)
        earlier, start = tuning.choice, time.perf_counter()
        while tuning.choice == earlier and on_first(time.perf_counter() - start) < most_seconds:
            loop.train(_TURN_STEPS // 2)
        row = {"rate": rate, "after": time.perf_counter() - start, "choice": tuning.choice}
        rows.append(row | {"step": median(loop.measure(_TURN_STEPS)[0] for _ in range(3))})
    return rows


def _set_rate(megabits: int) -> None:
    """On this worker's own test host."""
    command = f"tc qdisc replace dev {INTERFACE} root tbf rate {megabits}mbit burst 128kb latency 400ms"
    subprocess.run(command.split(), check=True)
    dist.barrier()


PARTS: dict[str, Callable[..., object]] = {
    "accuracy": measure_accuracy,
    "stage": measure_stage,
    "projection": measure_projection,
    "cost": measure_cost,
    "memory": measure_memory,
    "retuning": measure_retuning,
}
