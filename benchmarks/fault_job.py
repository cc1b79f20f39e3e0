"""The training that the fault benchmark disturbs. Each worker notes the time of every step in a file of its own.

With a task as its argument this is a user's script. Without, it reads tasks from its input and forks a job for each,
which saves the seconds that imports take.
"""

import faulthandler
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import ledger_job
from lightning_distrain import DistrainFabricStrategy, DistrainStrategy
from lightning_distrain.app.reference import ReferenceModule
from lightning_distrain.app.text import ByteTransformer, TextData
from lightning_distrain.app.vision import ConvNet, FashionMNISTData
from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.launch import command
from lightning_distrain.model_parallel.shard_spec import local_of


class Small(ReferenceModule):
    """Its epochs are short, so that many deaths fall in validation and checkpoints."""

    def __init__(self) -> None:
        super().__init__(num_classes=4)
        self.layers = nn.Sequential(nn.Linear(64, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 4))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


class SmallData(L.LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        inputs = torch.randn(960, 64, generator=torch.Generator().manual_seed(0))
        self.samples = TensorDataset(inputs, inputs[:, :4].argmax(1))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.samples, 16, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.samples, 64)


class Witness(L.Callback):
    """The job ends after the epoch in which a file ``end`` appears."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def note(self, **entry: object) -> None:
        with open(self._folder / f"{os.getpid()}.log", "a") as log:
            place = {"time": time.monotonic(), "host": int(os.environ["NODE_RANK"]), "slot": int(os.environ["RANK"])}
            print(json.dumps(place | entry), file=log)

    def is_to_end(self) -> bool:
        return (self._folder / "end").exists()

    def note_end(self, module: nn.Module, loss: float) -> None:
        own = {name: local_of(each) for name, each in module.state_dict().items()}
        self.note(weights=list(checksums(own).values()), loss=loss)

    def setup(self, *_: object, **__: object) -> None:
        self.note()

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:  # type: ignore[override]
        self.note(workers=trainer.world_size, rank=trainer.global_rank)

    def on_train_epoch_end(self, trainer: L.Trainer, *_: object) -> None:  # type: ignore[override]
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(self.is_to_end(), all=False)

    def on_fit_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.note_end(module, float(trainer.callback_metrics.get("val_loss", 0)))


def with_trainer(task: dict[str, Any], module: ReferenceModule, data: L.LightningDataModule) -> None:
    folder, steps = Path(task["folder"]), task.get("steps")
    L.Trainer(
        strategy=DistrainStrategy(task["settings"]),
        accelerator="cpu",
        callbacks=[Witness(folder), ModelCheckpoint(folder / "checkpoints")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        max_epochs=-1,
        **({"max_steps": steps, "val_check_interval": steps, "check_val_every_n_epoch": None} if steps else {}),
    ).fit(module, data)


def with_fabric(fabric: L.Fabric, task: dict[str, Any], module: ReferenceModule, data: L.LightningDataModule) -> None:
    witness = Witness(folder := Path(task["folder"]))
    witness.note()
    model, optimizer = fabric.setup(module, module.make_optimizer())
    training, validation = fabric.setup_dataloaders(data.train_dataloader(), data.val_dataloader())
    fabric.strategy.restore({"model": model, "optimizer": optimizer, "loader": training})
    is_over = False
    while not is_over:
        model.train()
        for inputs, targets in training:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
            optimizer.step()
            witness.note(workers=fabric.world_size, rank=fabric.global_rank)
        model.eval()
        module.held_out_loss.reset()
        with torch.no_grad():
            for inputs, targets in validation:
                module.held_out_loss.update(nn.functional.cross_entropy(model(inputs), targets), len(targets))
        loss = float(module.held_out_loss.compute())
        fabric.save(folder / "checkpoints" / "last.ckpt", {"model": model, "optimizer": optimizer})
        is_over = bool(fabric.all_reduce(torch.tensor(float(witness.is_to_end())), reduce_op="max"))
    witness.note_end(module, loss)


def train(task: dict[str, Any]) -> None:
    L.seed_everything(task.get("seed", 0), verbose=False)
    if task["job"] == "ledger":
        ledger_job.train(task, Witness(Path(task["folder"])))
        return
    module, data = {
        "small": lambda: (Small(), SmallData()),
        "text": lambda: (ByteTransformer(), TextData()),
        "vision": lambda: (ConvNet(), FashionMNISTData(task["fashion_mnist"])),
    }[task["job"]]()
    if task.get("front_end") == "fabric":
        L.Fabric(accelerator="cpu", strategy=DistrainFabricStrategy(task["settings"])).launch(
            with_fabric, task, module, data
        )
    else:
        with_trainer(task, module, data)


def train_in_forks(task: dict[str, Any]) -> None:
    os.setpgid(0, 0)
    os.environ.update(task["variables"])
    os.dup2(os.open(Path(task["folder"]) / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    command.is_interactive = lambda: True
    train(task)


def serve() -> None:
    """For each task it prints the launcher's process id, and then its exit status."""
    for line in sys.stdin:
        launcher = multiprocessing.get_context("fork").Process(target=train_in_forks, args=(json.loads(line),))
        launcher.start()
        print(launcher.pid, flush=True)
        launcher.join()
        print(launcher.exitcode, flush=True)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR2)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    train(json.loads(sys.argv[1])) if sys.argv[1:] else serve()
