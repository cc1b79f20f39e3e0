"""Tensor and pipeline parallelism, ours and torch's own, on the same model and data. Runs in a worker."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.methods import Meter
from benchmarks.parallel_parts import in_turns
from lightning_distrain import DistributedTrainer

_WIDTH, _BLOCKS, _BATCH, _MICRO_BATCHES = 512, 8, 256, 4
_PLAN = {"*.up": "colwise", "*.down": "rowwise"}
_OURS: dict[str, dict[str, Any]] = {
    "tensor": {"plan": _PLAN},
    "pipeline": {"split_points": [str(_BLOCKS // 2)], "loss": "mse_loss", "micro_batches": _MICRO_BATCHES},
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


def _ours(kind: str, model: nn.Sequential, inputs: Tensor, targets: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    trainer = DistributedTrainer(model, optimizer, {"parallelism": kind, "model_parallel": _OURS[kind]})

    def step() -> Tensor:
        if kind == "pipeline":
            loss = trainer.pipeline_loss(inputs, targets)
        else:
            loss = nn.functional.mse_loss(model(inputs), targets)
        trainer.training_step(loss)
        return loss

    return step


def _stock(kind: str, model: nn.Sequential, inputs: Tensor, targets: Tensor) -> Callable[[], Tensor]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    if kind == "tensor":
        plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    else:
        model = model[rank * _BLOCKS // 2 : (rank + 1) * _BLOCKS // 2]
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, _MICRO_BATCHES, nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> Tensor:
        losses: list[Tensor] = []
        if kind == "tensor":
            losses.append(nn.functional.mse_loss(model(inputs), targets))
            losses[0].backward()
        elif rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses, torch.zeros(())) / max(1, len(losses))

    return step


class Run:
    def __init__(self, make_step: Callable[..., Callable[[], Tensor]], kind: str) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(*(Block() for _ in range(_BLOCKS)))
        self._step = make_step(kind, model, torch.randn(_BATCH, _WIDTH), torch.randn(_BATCH, _WIDTH))

    def measure(self, steps: int) -> tuple[float, float]:
        meter = Meter()
        for _ in range(steps):
            self.loss = self._step().detach()
        return meter.read(steps)


def measure_split(kind: str, rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Two workers train 17 M parameters on one batch. Both methods must reach the same loss."""
    runs = {f"stock_{kind}": Run(_stock, kind), kind: Run(_ours, kind)}
    results = in_turns(runs, rounds, steps=2)
    if dist.get_rank() == 1:
        torch.testing.assert_close(*(float(run.loss) for run in runs.values()), rtol=1e-3, atol=0)
    return results
