"""One epoch, with one worker that is several times slower. Runs in a worker."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from benchmarks.catalogue import SETTINGS
from benchmarks.methods import Job, Loop, Meter, evaluate, loss_of, rate_at
from lightning_distrain import DistributedDataParallel
from lightning_distrain.app.text import TextData

SLOWDOWN = 4
_TEXT_BATCHES = 600


def measure_epochs(job: Job, methods: list[str], seeds: int) -> dict[str, list[dict[str, float]]]:
    results: dict[str, list[dict[str, float]]] = {method: [] for method in methods}
    for seed in range(seeds):
        for method in methods:
            results[method].append(_epoch(job, method, seed))
            if dist.get_rank() == 0:
                print(f"  {method}, seed {seed}: {results[method][-1]}", file=sys.stderr, flush=True)
    return results


def _epoch(job: Job, method: str, seed: int) -> dict[str, float]:
    """The last worker also takes steps of a second model. So its core is busy, as a slow machine's is."""
    ballast = Loop("no_communication", job, seed, total_steps=10**6)
    extra_steps = (SLOWDOWN - 1) * (dist.get_rank() == dist.get_world_size() - 1)
    torch.manual_seed(seed)
    module = job.model()
    model = DistributedDataParallel(module, SETTINGS[method])
    optimizer = model.setup_optimizer(module.make_optimizer())
    loader = job.data.train_dataloader()
    if isinstance(job.data, TextData):
        part = Subset(loader.dataset, range(_TEXT_BATCHES * loader.batch_size))
        loader = DataLoader(part, loader.batch_size, shuffle=True, collate_fn=loader.collate_fn)
    loader = model.setup_dataloader(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: rate_at(model.job_step, len(loader)))
    meter, samples = Meter(), 0
    for inputs, targets in loader:
        ballast.train(extra_steps)
        optimizer.zero_grad()
        loss_of(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        samples += len(inputs)
    figures = {"seconds": meter.read(1)[0], "share": samples / len(loader.dataset)}
    return figures | evaluate(module, job.data.val_dataloader())
