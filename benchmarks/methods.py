"""The reference jobs, and the ways of training them that are compared. Runs in a worker."""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.catalogue import SETTINGS
from benchmarks.hosts import bytes_sent
from lightning_distrain import DistrainStrategy, DistributedDataParallel, ParallelExecutor
from lightning_distrain.app.reference import loss as loss_of
from lightning_distrain.app.text import ByteTransformer, TextData
from lightning_distrain.app.vision import ConvNet, FashionMNISTData

WARMUP_STEPS = 30
UNTIMED_STEPS = 3
"""Both sides learn their bucket order in the first step, and torch's PowerSGD hook starts in the third."""


@dataclass
class Job:
    model: type[ByteTransformer | ConvNet]
    data: TextData | FashionMNISTData

    @classmethod
    def named(cls, name: str, fashion_mnist: str) -> "Job":
        return cls(ByteTransformer, TextData()) if name == "text" else cls(ConvNet, FashionMNISTData(fashion_mnist))

    def loader(self, seed: int) -> DataLoader[Any]:
        """Every method gets the same samples in the same order."""
        plain = self.data.train_dataloader()
        sampler: DistributedSampler[Any] = DistributedSampler(plain.dataset, seed=seed, drop_last=True)
        return DataLoader(plain.dataset, plain.batch_size, sampler=sampler, collate_fn=plain.collate_fn, drop_last=True)


def on_first(value: Any) -> Any:
    """Worker 0's."""
    return ParallelExecutor({"backend": "cpu"})._comm.all_gather_object("the benchmark's own figures", value)[0]


def rate_at(step: float, total_steps: float) -> float:
    return min(1, (step + 1) / WARMUP_STEPS) * max(0, 1 - step / total_steps)


@torch.no_grad()
def evaluate(module: nn.Module, loader: DataLoader[Any], is_shared: bool = False) -> dict[str, float]:
    """If ``is_shared``, all workers have these weights, and each takes a part of the batches."""
    first, stride = (dist.get_rank(), dist.get_world_size()) if is_shared else (0, 1)
    module.eval()
    sums = torch.zeros(3, dtype=torch.float64)
    for inputs, targets in itertools.islice(loader, first, None, stride):
        logits, count = module(inputs), targets.numel()
        sums += torch.tensor([count * loss_of(logits, targets), (logits.argmax(-1) == targets).sum(), count])
    module.train()
    if is_shared:
        dist.all_reduce(sums)
    return {"loss": float(sums[0] / sums[2]), "accuracy": float(sums[1] / sums[2])}


def wrap(method: str, module: nn.Module, optimizer: torch.optim.Optimizer) -> nn.Module:
    if method == "no_communication":
        return module
    if method in SETTINGS:
        ours = DistributedDataParallel(module, SETTINGS[method])
        ours.setup_optimizer(optimizer)
        return ours
    stock = nn.parallel.DistributedDataParallel(module, **stock_options(method))
    add_hook(method, stock)
    return stock


def stock_options(method: str) -> dict[str, Any]:
    """With more than one bucket, the PowerSGD hook hangs on gloo."""
    return {"bucket_cap_mb": 1000} if method == "powersgd" else {}


def add_hook(method: str, stock: nn.parallel.DistributedDataParallel) -> None:
    if method == "fp16":
        stock.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        stock.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


class Loop:
    """A plain torch loop."""

    def __init__(self, method: str, job: Job, seed: int, total_steps: float, rate_scale: float = 1.0) -> None:
        torch.manual_seed(seed)
        self._job, self.module = job, job.model()
        self._optimizer = self.module.make_optimizer()
        self._optimizer.param_groups[0]["lr"] *= rate_scale
        self.model = wrap(method, self.module, self._optimizer)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, lambda step: rate_at(step, total_steps))
        self._batches = _endless(job.loader(seed))

    def train(self, steps: int) -> None:
        for inputs, targets in itertools.islice(self._batches, steps):
            self._optimizer.zero_grad()
            loss_of(self.model(inputs), targets).backward()
            self._optimizer.step()
            self._schedule.step()

    def measure(self, steps: int) -> tuple[float, float]:
        """Seconds and bytes for each step."""
        meter = Meter()
        self.train(steps)
        self.rest()
        return meter.read(steps)

    def train_to_the_end(self, steps: int) -> dict[str, float]:
        """The bytes include the averaging that local steps end with."""
        meter = Meter()
        self.train(steps)
        self.agree()
        return {"bytes": meter.read(steps)[1]} | evaluate(self.module, self._job.data.val_dataloader())

    def agree(self) -> None:
        if isinstance(self.model, DistributedDataParallel) and self.model._engine.replica.steps_alone:
            self.model.sync_parameters()

    def rest(self) -> None:
        """While other methods have their turn, which this one's metrics must not take for a slow loader."""
        if isinstance(self.model, DistributedDataParallel):
            self.model._engine.observer.pause()


class TrainerRun(pl.Callback):
    """``Trainer.fit`` with only ``strategy=`` changed. Each measurement is a short fit of its own."""

    def __init__(self, method: str, job: Job) -> None:
        self._method, self._job, self._module = method, job, job.model()

    def measure(self, steps: int) -> tuple[float, float]:
        self._steps = steps
        pl.Trainer(
            strategy=DistrainStrategy(SETTINGS[self._method]) if self._method in SETTINGS else self._method,
            accelerator="cpu",
            devices=(per_host := int(os.environ["LOCAL_WORLD_SIZE"])),
            num_nodes=dist.get_world_size() // per_host,
            max_steps=UNTIMED_STEPS + steps,
            limit_val_batches=0,
            callbacks=[self],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(self._module, self._job.data.train_dataloader())
        return self._result

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:  # type: ignore[override]
        if trainer.global_step == UNTIMED_STEPS:
            self._meter = Meter()
        elif trainer.global_step == trainer.max_steps:
            self._result = self._meter.read(self._steps)


class Meter:
    """From a barrier to a barrier, so that it times the slowest worker."""

    def __init__(self) -> None:
        dist.barrier()
        self._bytes, self._time = bytes_sent(), time.perf_counter()

    def read(self, steps: int) -> tuple[float, float]:
        dist.barrier()
        return (time.perf_counter() - self._time) / steps, (bytes_sent() - self._bytes) / steps


def _endless(loader: DataLoader[Any]) -> Iterator[Any]:
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
        yield from loader
