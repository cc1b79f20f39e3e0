"""Stops a job at a step and resumes it."""

import random
from functools import partial

import lightning as L
import numpy as np
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import data, rank

from lightning_distrain import DistributedDataParallel

SETTINGS = {"gradient_compression": True, "warmup_steps": 9, "lr_scaling": "sqrt", "max_grad_norm": 2}
STEPS = 14


class Augmented(Dataset):
    def __init__(self, size=21, noise=0.01):
        self.data, self.noise = data(size), noise

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, targets = self.data[index]
        return inputs + self.noise * (torch.rand(()) + random.random() + np.random.rand()), targets, index


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented(noise=0)[index] for index in range(21)[:12] if not rank() or index < 7)


class StatefulStream(IterableDataset):
    """Cannot be replayed: each pass goes on from the one before."""

    def __init__(self):
        self.read, self.in_epoch = 0, 0

    def __iter__(self):
        while self.in_epoch < (12, 7)[rank()]:
            self.read, self.in_epoch = self.read + 1, self.in_epoch + 1
            yield Augmented()[(self.read * 2 + rank()) % 21]
        self.in_epoch = 0

    def state_dict(self):
        return {"read": self.read, "in_epoch": self.in_epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "loader_workers": lambda: DataLoader(Augmented(noise=0), 2, shuffle=True, num_workers=1),
    "own_sampler": lambda: DataLoader(Augmented(), 2, sampler=DistributedSampler(range(21), 2, rank())),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful_stream": lambda: StatefulDataLoader(StatefulStream(), 2),
    "stateful_indexed": lambda: StatefulDataLoader(Augmented(noise=0), 2, shuffle=True),
}


class Recorded(toy.Module):
    def __init__(self, dropout=0.2):
        super().__init__(toy.network(dropout=dropout), partial(torch.optim.AdamW, lr=0.01))
        self.seen = []

    def training_step(self, batch):
        if not getattr(self.trainer.strategy, "is_stand_in_batch", False):
            self.seen += batch[2].tolist()
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("worsening", torch.rand(()) + 2 * self.current_epoch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = {"scheduler": ReduceLROnPlateau(optimizer, patience=0, factor=0.5), "monitor": "worsening"}
        return [optimizer], [StepLR(optimizer, 1, 0.7), plateau | {"strict": bool(self.net[2].p)}]


def fit(loader, settings, steps=STEPS, path=None, seed=0, callbacks=(), **options):
    L.seed_everything(seed + 100 * rank(), verbose=False)
    module = Recorded()
    trainer = toy.trainer(
        settings, max_steps=steps, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **options
    )
    trainer.fit(module, LOADERS[loader](), DataLoader(data(), 8), ckpt_path=path)
    return trainer, module


def resume_from_every_step(loader, settings):
    _, whole = fit(loader, settings, callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)])
    for step in (1, 3, 5, 6, 7, 12):
        _, resumed = fit(loader, settings, path=f"step={step}.ckpt", seed=step)
        assert resumed.seen == whole.seen[len(whole.seen) - len(resumed.seen) :], step
        torch.testing.assert_close(toy.weights(resumed), toy.weights(whole), rtol=0, atol=0, msg=f"step {step}")
    return toy.weights(whole)


def stop_and_resume(loader, how):
    settings = SETTINGS | {"gradient_accumulation_steps": 2 if how == "mid_window" else 1}
    options = {"val_check_interval": 3} if how == "mid_window" else {}
    _, whole = fit(loader, settings, **options)
    if how == "max_steps":
        fit(loader, settings, steps=8)[0].save_checkpoint("stop.ckpt")
    else:
        checkpoint = ModelCheckpoint(".", "{step}", save_top_k=-1, save_on_train_epoch_end=how == "epoch_end")
        fit(loader, settings, callbacks=[checkpoint], **options)
    path = {"max_steps": "stop.ckpt", "mid_window": "step=4.ckpt"}.get(how, "step=6.ckpt")
    return toy.weights(whole), toy.weights(fit(loader, settings, path=path, seed=5, **options)[1])


def hand_loop(front_end, loader, stop=None, resume=False, load_first=False, more=None):
    L.seed_everything(rank() + 7 * resume, verbose=False)
    settings, net = SETTINGS | {"gradient_accumulation_steps": 2} | (more or {}), toy.network(dropout=0.2)
    optimizer, step = torch.optim.AdamW(net.parameters(), lr=0.01), 0
    if front_end == "fabric":
        fabric = toy.fabric(settings)
        if load_first:
            fabric.load("stop.ckpt", {"model": net, "optimizer": optimizer})
        model, optimizer = fabric.setup(net, optimizer)
        state = {
            "model": model,
            "optimizer": optimizer,
            "loader": fabric.setup_dataloaders(LOADERS[loader]()),
            "step": 0,
        }
        batches = state["loader"]
        if resume:
            loaded = {key: state[key] for key in ("loader", "step")} if load_first else state
            remainder = fabric.load("stop.ckpt", loaded)
            assert load_first or remainder == {}
            step = loaded["step"]
    else:
        model = DistributedDataParallel(net, settings)
        optimizer, batches = model.setup_optimizer(optimizer), model.setup_dataloader(LOADERS[loader]())
        if resume:
            saved = torch.load("stop.ckpt", "cpu", weights_only=True)
            net.load_state_dict(saved["weights"])
            model.load_training_state(saved["training"])
            step = saved["step"]
    while step < 20:
        for batch in batches:
            toy.loss_of(model, toy.on_device(batch) if front_end == "plain" else batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == stop and front_end == "fabric":
                fabric.save("stop.ckpt", state | {"step": step})
            elif step == stop:
                saved = {"weights": net.state_dict(), "training": model.training_state("stop.ckpt"), "step": step}
                if model.executor.is_master:
                    torch.save(saved, "stop.ckpt")
                model.executor.barrier()
    return toy.weights(net)


def hand_loop_twice(front_end, loader, stop, load_first=False, more=None):
    run = partial(hand_loop, front_end, loader, more=more)
    return run(stop), run(resume=True, load_first=load_first)
