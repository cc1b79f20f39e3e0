"""One host's part of a benchmark. It gets its task as JSON, and worker 0 writes the result."""

import gc
import json
import logging
import random
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import (
    finetune_parts,
    hugging_face_parts,
    micro,
    network_parts,
    parallel_parts,
    race_parts,
    scaling_parts,
    split_parts,
    telemetry_parts,
    uneven,
)
from benchmarks.catalogue import SETTINGS
from benchmarks.methods import UNTIMED_STEPS, Job, Loop, TrainerRun
from lightning_distrain import ParallelExecutor


def measure_speed(job: Job, methods: list[str], rounds: int, steps: int) -> dict[str, list[tuple[float, float]]]:
    """Many short rounds in shuffled order, so that the machine's moods fall on all methods alike."""
    runs: dict[str, Loop | TrainerRun] = {}
    for method in methods:
        if method.startswith("trainer_"):
            runs[method] = TrainerRun(method.removeprefix("trainer_"), job)
        else:
            runs[method] = loop = Loop(method, job, seed=0, total_steps=10 * rounds * steps)
            loop.train(UNTIMED_STEPS)
    # A full collection over all these models and imports would fall into one method's round.
    gc.collect()
    gc.freeze()
    results: dict[str, list[tuple[float, float]]] = {method: [] for method in methods}
    for index in range(rounds):
        for method in random.Random(index).sample(methods, len(methods)):
            if isinstance(run := runs[method], Loop):
                run.train(1)  # Its weights have left the caches.
            results[method].append(run.measure(steps))
    return results


def measure_quality(job: Job, seeds: dict[str, int], steps: int) -> dict[str, list[dict[str, float]]]:
    results: dict[str, list[dict[str, float]]] = {method: [] for method in seeds}
    for method, count in seeds.items():
        for seed in range(count):
            results[method].append(Loop(method, job, seed, steps).train_to_the_end(steps))
            if dist.get_rank() == 0:
                print(f"  {method}, seed {seed}: {results[method][-1]}", file=sys.stderr, flush=True)
    return results


def measure_traffic(job: Job, methods: list[str]) -> dict[str, float]:
    """The bytes that the busiest host sends in a step."""
    results = {}
    for method in methods:
        loop = Loop(method, job, seed=0, total_steps=100)
        steps = max(UNTIMED_STEPS, SETTINGS.get(method, {}).get("sync_frequency", 1))
        loop.train(steps + 2)  # Past the first exchange, which may overlap two steps.
        sent = torch.tensor(loop.measure(steps)[1])
        dist.all_reduce(sent, dist.ReduceOp.MAX)
        results[method] = float(sent)
    return results


_PARTS: dict[str, Callable[..., object]] = {
    "speed": measure_speed,
    "quality": measure_quality,
    "traffic": measure_traffic,
    "uneven": uneven.measure_epochs,
    "codecs": micro.measure_codecs,
    "transport": micro.measure_transport,
    "size": micro.measure_size,
    "tensors": micro.measure_tensors,
    "split": split_parts.measure_split,
    "fits": network_parts.measure_fits,
    "sweep": scaling_parts.sweep,
    "finetune": finetune_parts.measure_fits,
    "pause": finetune_parts.measure_pause,
    "hugging_face": hugging_face_parts.fine_tune,
    **race_parts.PARTS,
    **telemetry_parts.PARTS,
    **parallel_parts.PARTS,
}


def main(task: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    executor = ParallelExecutor({"backend": "cpu"} | task["settings"])
    arguments = task["arguments"]
    if "job" in arguments:
        arguments["job"] = Job.named(*arguments["job"])
    result = _PARTS[task["part"]](**arguments)
    executor.barrier()
    if executor.is_master:
        Path(task["output"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
