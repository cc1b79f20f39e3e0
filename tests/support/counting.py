"""A job on many kinds of loader, whose weights record how often each sample was trained on, and in which step."""

import os
from dataclasses import dataclass
from pathlib import Path

import growing
import lightning as L
import mortal
import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES = 93


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


class SizedStream(Stream):
    def __len__(self):
        return SAMPLES


def own_part():
    return range(dist.get_rank(), SAMPLES, dist.get_world_size())


class StatefulStream(IterableDataset):
    """It is split by rank, and begins its pass at ``start``."""

    def __init__(self, start=0):
        self.position = start

    def __iter__(self):
        for sample in own_part()[self.position :]:
            self.position += 1
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "stream": lambda size: DataLoader(Stream(), size),
    "sized stream": lambda size: DataLoader(SizedStream(), size),
    "stream of batches": lambda size: DataLoader(Stream(), size, num_workers=1),
    "indexed": lambda size: DataLoader(torch.arange(SAMPLES), size),
    "split by rank": lambda size: DataLoader(own_part(), size),
    "split and shuffled": lambda size: DataLoader(own_part(), size, shuffle=True),
    "stateful stream": lambda size: StatefulDataLoader(StatefulStream(), size),
    "stateful stream that has moved on": lambda size: StatefulDataLoader(StatefulStream(start=1), size),
    "several": lambda size: [DataLoader(range(SAMPLES), size), DataLoader(range(SAMPLES), size)],
    "several with a stream": lambda size: [DataLoader(Stream(), size), DataLoader(range(SAMPLES), size)],
}


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.times = torch.nn.Parameter(torch.zeros(SAMPLES, dtype=torch.float64))

    def forward(self, samples):
        return self.times[samples].mean()


class Counter(torch.optim.Optimizer):
    """Adds to each sample's weight how often it is in the gradient, and lists the samples of each step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0, "steps": []})

    def step(self, closure=None):
        if closure is not None:
            closure()
        [group] = self.param_groups
        [times] = group["params"]
        times.data += (times.grad / times.grad[times.grad > 0].min()).round()
        group["steps"] = [*group["steps"], times.grad.nonzero().flatten().tolist()]


@dataclass
class Job:
    """It raises in batch ``fails_in``. After batch ``loses_after``, its last worker dies and the others save."""

    folder: Path
    front_end: str
    kind: str = "stream"
    batch: int | tuple[int, ...] = 3
    window: int = 2
    fails_in: int | None = None
    loses_after: int | None = None
    fate: mortal.Fate | None = None
    recovers: bool = True
    path: Path | None = None
    is_manual: bool = False
    saves_after: int | None = None

    @property
    def settings(self):
        recovery = {"resume_folder": self.folder / "resume", "max_restarts": 0}
        return {"min_workers": 1, "recovery": recovery} if self.recovers else {}

    def loader(self):
        return LOADERS[self.kind](self.batch if isinstance(self.batch, int) else self.batch[toy.rank()])

    def before_forward(self, index):
        if self.fate is not None:
            self.fate.reach("forward")
        if index == self.fails_in:
            raise ZeroDivisionError

    def lose_and_save(self, barrier, save):
        barrier()
        if dist.get_rank() == dist.get_world_size() - 1:
            mortal.die()
        save(self.folder / "resume" / "after-a-loss.ckpt")
        barrier()
        mortal.die()

    def finish(self, tally, optimizer):
        torch.save((tally.times.tolist(), optimizer.param_groups[0]["steps"]), self.folder / f"{os.getpid()}.end")

    def run(self):
        {"trainer": self._fit, "fabric": self._loop}[self.front_end]()

    def run_on_a_host(self, founders):
        mortal.as_in_a_notebook()
        growing.wait_until_asked(self.folder, founders)
        self.run()

    def _fit(self):
        options = {
            "max_epochs": 1,
            "default_root_dir": self.folder,
            "use_distributed_sampler": "split" not in self.kind,
        }
        trainer = toy.trainer(self.settings, accumulate_grad_batches=1 if self.is_manual else self.window, **options)
        trainer.fit(Module(self), ckpt_path=self.path)

    def _loop(self):
        L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy(self.settings)).launch(self._hand_written)

    def _hand_written(self, fabric):
        model, optimizer = fabric.setup(tally := Tally(), Counter(tally.parameters()))
        loader = fabric.setup_dataloaders(self.loader(), use_distributed_sampler="split" not in self.kind)
        fabric.strategy.restore(state := {"model": model, "optimizer": optimizer, "batches": 0})
        if self.path is not None:
            state["loader"] = loader
            fabric.load(self.path, state)
        for batch in loader:
            state["batches"] += 1
            self.before_forward(state["batches"] - 1)
            with fabric.no_backward_sync(model, enabled=state["batches"] % self.window > 0):
                fabric.backward(model(batch))
            if state["batches"] % self.window == 0:
                optimizer.step()
                optimizer.zero_grad()
            if state["batches"] - 1 == self.loses_after:
                self.lose_and_save(fabric.barrier, lambda path: fabric.save(path, state | {"loader": loader}))
        if state["batches"] % self.window:
            optimizer.step()
        self.finish(tally, optimizer)


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.tally = job, Tally()
        self.automatic_optimization = not job.is_manual

    def train_dataloader(self):
        return self.job.loader()

    def training_step(self, batch, batch_idx):
        self.job.before_forward(batch_idx)
        loss = self.tally(batch[0] if "several" in self.job.kind else batch)
        if self.automatic_optimization:
            return loss
        is_due = (batch_idx + 1) % self.job.window == 0 or self.trainer.is_last_batch
        with self.optimizers().toggle_model(is_due):
            self.manual_backward(loss)
        if is_due:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == self.job.saves_after:
            self.trainer.save_checkpoint(self.job.folder / "later.ckpt")
        if batch_idx == self.job.loses_after:
            self.job.lose_and_save(self.trainer.strategy.barrier, self.trainer.save_checkpoint)

    def configure_optimizers(self):
        return Counter(self.parameters())

    def on_fit_end(self):
        self.job.finish(self.tally, self.trainer.optimizers[0])
