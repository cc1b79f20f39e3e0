"""A job with a schedule and a running average, over many kinds of loader, whose steps all have a known global batch.

Step k of an epoch is on the samples from k times the global batch on, so one process gives the answer.
"""

import json
import os
from functools import partial
from pathlib import Path

import lightning as L
import mortal
import torch
import torch.distributed as dist
import toy
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

WORKERS, BATCH, SAMPLES, EPOCHS = 3, 2, 45, 2
"""The last step of an epoch has one sample for each worker."""


def data():
    return Subset(mortal.data(), range(SAMPLES))


class Stream(IterableDataset):
    def __init__(self, by_rank):
        self.by_rank = by_rank

    def __iter__(self):
        first, stride = (dist.get_rank(), dist.get_world_size()) if self.by_rank else (0, 1)
        return iter(Subset(data(), range(first, SAMPLES, stride)))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        own = range(dist.get_rank(), SAMPLES, dist.get_world_size())
        while self.position < len(own):
            self.position += 1
            yield data()[own[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Unrepeatable(IterableDataset):
    """It holds a generator, so it cannot be copied."""

    def __init__(self):
        self.passes = (iter(data()) for _ in range(99))

    def __iter__(self):
        return next(self.passes)


def own_part(rank, size):
    return Subset(data(), range(rank, SAMPLES, size))


LOADERS = {
    "indexed": lambda *_: DataLoader(data(), BATCH),
    "loader workers": lambda *_: DataLoader(data(), BATCH, num_workers=1),
    "stateful": lambda *_: StatefulDataLoader(data(), batch_size=BATCH),
    "unequal batches": lambda rank, _: DataLoader(data(), (1, 4, 1)[rank]),
    "distributed sampler": lambda *_: DataLoader(data(), BATCH, sampler=DistributedSampler(data(), shuffle=False)),
    "shared stream": lambda *_: DataLoader(Stream(by_rank=False), BATCH),
    "stream without a copy": lambda *_: DataLoader(Unrepeatable(), BATCH),
    "stream by rank": lambda *_: DataLoader(Stream(by_rank=True), BATCH),
    "stateful stream": lambda *_: StatefulDataLoader(StatefulStream(), BATCH),
    "split by rank": lambda rank, size: DataLoader(own_part(rank, size), BATCH),
    "several": lambda *_: [DataLoader(data(), BATCH), DataLoader(Stream(by_rank=False), BATCH)],
}


def optimizer_and_schedule(parameters, steps):
    """The schedule raises if it is stepped once too often."""
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    return optimizer, OneCycleLR(optimizer, 0.1, total_steps=steps)


def steps_of(window):
    return EPOCHS * -(-SAMPLES // (WORKERS * BATCH * window))


def average_of(net):
    return AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8))


def one_process(window=1, max_steps=None):
    """Return the weights and their running average."""
    net = toy.network()
    (optimizer, scheduler), average = optimizer_and_schedule(net.parameters(), steps_of(window)), average_of(net)
    for batch in toy.combined(data(), WORKERS * BATCH * window, EPOCHS)[:max_steps]:
        optimizer.zero_grad()
        toy.loss_of(net, batch).backward()
        optimizer.step()
        scheduler.step()
        average.update_parameters(net)
    return toy.weights(net), toy.weights(average.module)


def finish(folder, net, average):
    torch.save((toy.weights(net), toy.weights(average.module)), Path(folder) / f"{os.getpid()}.end")


def ends(folder):
    return [torch.load(path, "cpu") for path in Path(folder).glob("*.end")]


def note_size(folder, batch):
    with open(Path(folder) / f"{toy.rank()}.sizes", "a") as file:
        print(json.dumps(len(batch[0])), file=file)


def largest_batch(folder, rank):
    return max(map(int, (Path(folder) / f"{rank}.sizes").read_text().split()))


class Module(toy.Module):
    def __init__(self, kind, folder, fate, window, style):
        super().__init__()
        self.kind, self.folder, self.fate, self.window = kind, folder, fate, window
        self.automatic_optimization, self.average = style != "manual", average_of(self.net).requires_grad_(False)
        self.part = None

    def setup(self, stage):
        self.fate.arm()
        self.part = own_part(self.global_rank, self.trainer.world_size)

    def train_dataloader(self):
        if self.kind == "split in setup":
            return DataLoader(self.part, BATCH)
        return LOADERS[self.kind](self.global_rank, self.trainer.world_size)

    def training_step(self, batch, batch_idx):
        self.fate.reach("forward")
        parts = batch if self.kind == "several" else [batch]
        note_size(self.folder, parts[0])
        loss = sum(toy.loss_of(self.net, each) for each in parts) / len(parts)
        self.log("loss", loss, sync_dist=True)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.lr_schedulers().step()

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.strategy.barrier()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step > self.average.n_averaged:
            self.average.update_parameters(self.net)

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_schedule(self.net.parameters(), steps_of(self.window))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_fit_end(self):
        finish(self.folder, self.net, self.average)


def fit(settings, kind, folder, fate, window=1, style=None, max_steps=None):
    options = {"max_epochs": EPOCHS, "accumulate_grad_batches": window, "max_steps": max_steps or -1}
    trainer = toy.trainer(settings, use_distributed_sampler="split" not in kind, default_root_dir=folder, **options)
    trainer.fit(Module(kind, folder, fate, window, style))


def hand_written(fabric, kind, folder, fate, window, style, max_steps):
    """Nothing in it looks at ``did_update``. With a window, it accumulates by its own count of batches."""
    fate.arm()
    net = toy.network()
    optimizer, scheduler = optimizer_and_schedule(net.parameters(), steps_of(window))
    average, (model, optimizer) = average_of(net).to(fabric.device), fabric.setup(net, optimizer)
    loader = LOADERS[kind](fabric.global_rank, fabric.world_size)
    loader = fabric.setup_dataloaders(loader, use_distributed_sampler="split" not in kind)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}
    fabric.strategy.restore(state := state | {"epoch": 0, "step": 0, "batches": 0})
    for epoch in range(state["epoch"], EPOCHS):
        state["epoch"] = epoch
        for batch in loader:
            fate.reach("forward")
            note_size(folder, batch)
            state["batches"] += 1
            with fabric.no_backward_sync(model, enabled=style == "no sync" and state["batches"] % window > 0):
                fabric.backward(toy.loss_of(model, batch) / window)
            if state["batches"] % window:
                continue
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            average.update_parameters(net)
            state["step"] += 1
            if state["step"] == max_steps:
                return finish(folder, net, average)
        if style == "saves":
            fabric.save(folder / "last.pt", {"model": model, "optimizer": optimizer})
    return finish(folder, net, average)


def loop(settings, kind, folder, fate, window=1, style=None, max_steps=None):
    fabric = L.Fabric(accelerator=toy.accelerator(), strategy=toy.DistrainFabricStrategy(settings))
    fabric.launch(partial(hand_written, window=window, style=style, max_steps=max_steps), kind, folder, fate)


RUN = {"trainer": fit, "fabric": loop}


def supervised(front_end, settings, kind, folder, *arguments, **options):
    mortal.as_in_a_notebook()
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    RUN[front_end]({"num_workers": WORKERS} | settings, kind, folder, *arguments, **options)
