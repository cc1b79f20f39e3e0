"""A small Transformer-like model, split in each way, with plain torch in one process as the answer."""

import itertools

import lightning as L
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer

KINDS = ["sharded", "tensor", "pipeline"]
FRONT_ENDS = ["trainer", "fabric", "coordinator"]
SETTINGS = {
    "sharded": {},
    "tensor": {"plan": {"net.blocks.*.up": "colwise", "net.blocks.*.down": "rowwise"}},
    "pipeline": {"split_points": ["net.blocks.1"], "loss": "mse_loss", "micro_batches": 3},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(33), nn.Linear(33, 64), nn.Linear(64, 33)
        self.drop = nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.drop(self.down(self.up(self.norm(hidden)).tanh()))


class Net(nn.Module):
    """Its sizes do not divide evenly, and a value skips a stage."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(32, 33)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.last = nn.Linear(33, 2)

    def forward(self, inputs):
        hidden = start = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.last(hidden + start) + inputs[:, :2]


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


class Model(L.LightningModule):
    def __init__(self, net=Net, optimizer=adam, **options):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = net(**options).double()
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return loss_of(self, batch, self.trainer.strategy)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def loss_of(model, batch, owner):
    if owner.config.model_parallel.split_points:
        return owner.pipeline_loss(*batch[:2])
    return toy.loss_of(model, batch)


def settings(kind, hybrid=False, **others):
    """Under ``hybrid``, groups of two."""
    own = (
        SETTINGS.get(kind, {})
        | ({"inside": kind, "group_size": 2} if hybrid else {})
        | others.pop("model_parallel", {})
    )
    return {"parallelism": "hybrid" if hybrid else kind, "model_parallel": own} | others


def data_size(kind, workers):
    return workers if kind in ("sharded", "data") else workers // 2


def set_up(front_end, config, model, loader):
    """A hand-written loop's loader; what takes a step on a batch; what saves to a file; and the strategy or trainer."""
    optimizer = model.configure_optimizers()
    if front_end == "coordinator":
        trainer = DistributedTrainer(model, optimizer, config)

        def save(path):
            saved = {"state_dict": trainer.model.whole_state_dict(), "training": trainer.model.training_state()}
            if trainer.executor.is_master:
                torch.save(saved, path)
            trainer.barrier_sync()

        return (
            trainer.model.setup_dataloader(loader),
            lambda batch: trainer.training_step(loss_of(model, toy.on_device(batch), trainer)),
            save,
            trainer,
        )
    fabric = toy.fabric(config)
    wrapped, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(loader)

    def step(batch):
        fabric.backward(loss_of(wrapped, batch, fabric.strategy))
        optimizer.step()
        optimizer.zero_grad()

    return (
        loader,
        step,
        lambda path: fabric.save(path, {"state_dict": wrapped, "optimizer": optimizer}),
        fabric.strategy,
    )


def train(front_end, config, samples=21, batch=2, epochs=2, model=Model, sampler=None, **options):
    """Runs in a worker, and returns the weights of its checkpoint."""
    model, loader = model(), DataLoader(toy.data(samples), batch, sampler=sampler)
    if front_end == "trainer":
        trainer = toy.trainer(config, max_epochs=epochs, **options)
        trainer.fit(model, loader)
        trainer.save_checkpoint("end.ckpt")
    else:
        loader, step, save, _ = set_up(front_end, config, model, loader)
        for each in itertools.chain.from_iterable([loader] * epochs):
            step(each)
        save("end.ckpt")
    return saved_weights("end.ckpt")


def saved_weights(path):
    saved = torch.load(path, "cpu", weights_only=True)["state_dict"]
    return {name.removeprefix("net."): each for name, each in saved.items()}


def one_process(batches, model=Model, **options):
    model = model()
    return toy.one_process(batches, model, model.make_optimizer, **options)
