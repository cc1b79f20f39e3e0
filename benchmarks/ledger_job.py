"""The job whose samples the fault benchmark counts. The model itself records which samples it has been trained on.

Each sample adds its own entry of a vector to the loss, so after training that entry says how often the sample counted.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_distrain import DistrainFabricStrategy, DistrainStrategy

WORKERS, BATCH, STEPS_IN_AN_EPOCH, MOST_EPOCHS = 4, 4, 25, 400
SAMPLES = WORKERS * BATCH * STEPS_IN_AN_EPOCH
DATA_KINDS = ("indexed", "shared stream", "stream by rank")
_RATE, _PAUSE_SECONDS = 0.02, 0.01


def samples() -> TensorDataset:
    inputs = torch.randn(SAMPLES, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return TensorDataset(inputs, inputs[:, :2].tanh(), torch.arange(SAMPLES))


class Stream(IterableDataset[Any]):
    def __init__(self, is_by_rank: bool) -> None:
        self._is_by_rank = is_by_rank

    def __iter__(self) -> Iterator[Any]:
        data, (first, stride) = samples(), (dist.get_rank(), dist.get_world_size()) if self._is_by_rank else (0, 1)
        return (data[index] for index in range(first, SAMPLES, stride))


def loader_of(kind: str) -> DataLoader[Any]:
    return DataLoader(samples() if kind == "indexed" else Stream(kind == "stream by rank"), BATCH)


class Counting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 2)).double()
        self.uses = nn.Parameter(torch.zeros(MOST_EPOCHS, SAMPLES, dtype=torch.float64))

    def forward(self, batch: list[Tensor], epoch: int) -> Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1]) - self.uses[epoch, batch[2]].mean()

    def optimizer_and_schedule(self) -> tuple[torch.optim.Optimizer, Any]:
        groups = [{"params": self.layers.parameters(), "momentum": 0.5}, {"params": [self.uses], "lr": WORKERS * BATCH}]
        optimizer = torch.optim.SGD(groups, _RATE)
        decay = [lambda step: 1 - step / (MOST_EPOCHS * STEPS_IN_AN_EPOCH), lambda _: 1.0]
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, decay)


def undisturbed(epochs: int) -> dict[str, Tensor]:
    """Return the weights of one process on the same global batches."""
    optimizer, scheduler = (model := Counting()).optimizer_and_schedule()
    for epoch in range(epochs):
        for batch in DataLoader(samples(), WORKERS * BATCH):
            optimizer.zero_grad()
            model(batch, epoch).backward()
            optimizer.step()
            scheduler.step()
    return model.state_dict()


def save_end(folder: Path, model: Counting, epochs: int, wrong_totals: int) -> None:
    end = {"weights": model.state_dict(), "epochs": epochs, "wrong_totals": wrong_totals}
    torch.save(end, draft := folder / f"{os.getpid()}.draft")
    draft.replace(draft.with_suffix(".end"))


class Module(L.LightningModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model, self._folder, self._wrong_totals = Counting(), folder, 0

    def training_step(self, batch: list[Tensor]) -> Tensor:
        time.sleep(_PAUSE_SECONDS)
        return self.model(batch, self.current_epoch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("total", batch[2].sum().float(), reduce_fx="sum", sync_dist=True)

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._wrong_totals += int(self.trainer.callback_metrics["total"]) != sum(range(SAMPLES))

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.model.optimizer_and_schedule()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_fit_end(self) -> None:
        save_end(self._folder, self.model, self.current_epoch, self._wrong_totals)


def with_trainer(task: dict[str, Any], witness: L.Callback) -> None:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = L.Trainer(
        strategy=DistrainStrategy(task["settings"]),
        accelerator="cpu",
        callbacks=[witness],
        default_root_dir=task["settings"]["recovery"]["resume_folder"],
        max_epochs=MOST_EPOCHS,
        **quiet,
    )
    trainer.fit(Module(Path(task["folder"])), loader_of(task["data"]), DataLoader(samples(), 4 * BATCH))


def with_fabric(fabric: L.Fabric, task: dict[str, Any], witness: Any) -> None:
    witness.note()
    optimizer, scheduler = (counting := Counting()).optimizer_and_schedule()
    model, optimizer = fabric.setup(counting, optimizer)
    training = fabric.setup_dataloaders(loader_of(task["data"]))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": training, "epoch": 0}
    fabric.strategy.restore(state)
    for epoch in range(state["epoch"], MOST_EPOCHS):
        state["epoch"] = epoch
        for batch in training:
            time.sleep(_PAUSE_SECONDS)
            optimizer.zero_grad()
            fabric.backward(model(batch, epoch))
            optimizer.step()
            scheduler.step()
            witness.note(workers=fabric.world_size, rank=fabric.global_rank)
        fabric.save(
            Path(task["settings"]["recovery"]["resume_folder"]) / "last.pt", {"model": model, "optimizer": optimizer}
        )
        if fabric.all_reduce(torch.tensor(float(witness.is_to_end())), reduce_op="max"):
            break
    save_end(Path(task["folder"]), counting, state["epoch"] + 1, 0)


def train(task: dict[str, Any], witness: Any) -> None:
    if task["front_end"] == "trainer":
        with_trainer(task, witness)
    else:
        L.Fabric(accelerator="cpu", strategy=DistrainFabricStrategy(task["settings"])).launch(
            with_fabric, task, witness
        )
