"""A small problem, trained in each of the three ways, and by plain torch in one process as the answer."""

import itertools
import math
import os

import lightning as L
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistrainFabricStrategy, DistrainStrategy, DistributedDataParallel

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
FRONT_ENDS = ["trainer", "fabric", "plain"]
STRATEGY_FRONT_ENDS = FRONT_ENDS[:2]


def rank():
    return int(os.environ.get("RANK", 0))


def accelerator():
    """The workers of a test that is marked for GPUs use them."""
    return os.environ.get("TEST_ACCELERATOR", "cpu")


def on_device(batch):
    """A plain loop has to move its own batches."""
    return batch if accelerator() == "cpu" else move_data_to_device(batch, torch.device(accelerator()))


def data(size=24, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(32, width, generator=generator)[:size].to(dtype) for width in (32, 2)))


def network(dtype=torch.float64, dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Dropout(dropout), nn.Linear(48, 2)).to(dtype)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def weights(model):
    return {name.removeprefix("net."): tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_identical(results):
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def assert_match(results, expected, tolerance=1e-10):
    """The workers agree to the bit, and with ``expected`` to rounding."""
    assert_identical(results)
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)


def one_process(batches, model=None, optimizer=sgd, loss=loss_of, clip=None, multiplier=lambda step: 1.0):
    model = model or network()
    stepper = optimizer(model.parameters())
    base = stepper.param_groups[0]["lr"]
    for step, batch in enumerate(batches):
        stepper.zero_grad()
        loss(model, batch).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        stepper.param_groups[0]["lr"] = base * multiplier(step)
        stepper.step()
    return weights(model)


def combined(dataset, size, epochs=2):
    return list(DataLoader(dataset, size)) * epochs


class Module(L.LightningModule):
    def __init__(self, net=None, optimizer=sgd, loss=loss_of):
        super().__init__()
        self.net, self.make_optimizer, self.loss = net or network(), optimizer, loss

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def trainer(settings=None, **options):
    return L.Trainer(strategy=DistrainStrategy(settings), **(QUIET | {"accelerator": accelerator()} | options))


def fabric(settings=None, **options):
    launched = L.Fabric(strategy=DistrainFabricStrategy(settings), **({"accelerator": accelerator()} | options))
    launched.launch()
    return launched


def set_up(front_end, settings, net, optimizer, loader, **loader_options):
    """A hand-written loop's model, optimizer, loader, backward function, and the object that has ``did_update``."""
    if front_end == "fabric":
        launched = fabric(settings)
        model, optimizer = launched.setup(net, optimizer)
        loader = launched.setup_dataloaders(loader, **loader_options)
        return model, optimizer, loader, launched.backward, launched.strategy
    model = DistributedDataParallel(net, settings)
    loader = model.setup_dataloader(loader, **loader_options)
    return model, model.setup_optimizer(optimizer), loader, torch.Tensor.backward, model


def train(front_end, settings=None, loader=None, net=network, optimizer=sgd, loss=loss_of, epochs=2, shard=True):
    """Runs in a worker. ``loader`` and ``net`` are functions. A loss of None skips the batch."""
    loader, net = loader() if loader else DataLoader(data(), 2), net()
    if front_end == "trainer":
        trainer(settings, max_epochs=epochs, use_distributed_sampler=shard).fit(Module(net, optimizer, loss), loader)
        return weights(net)
    parts = set_up(front_end, settings, net, optimizer(net.parameters()), loader, use_distributed_sampler=shard)
    model, stepper, loader, backward, _ = parts
    for batch in itertools.chain.from_iterable([loader] * epochs):
        stepper.zero_grad()
        if (value := loss(model, on_device(batch) if front_end == "plain" else batch)) is not None:
            backward(value)
        stepper.step()
    return weights(net)


class Stepped(Module):
    def training_step(self, batch):
        return self.loss(self.net, batch, self.trainer.strategy)


def train_with(front_end, loss, loader, settings=None, net=network, optimizer=sgd, epochs=2, shard=True):
    """As ``train``, with a ``loss(model, batch, strategy)`` and a loader that is made after the launch."""
    net = net()
    if front_end == "trainer":
        module = Stepped(net, optimizer, loss)
        module.train_dataloader = loader
        trainer(settings, max_epochs=epochs, use_distributed_sampler=shard).fit(module)
        return weights(net)
    launched = fabric(settings)
    model, stepper = launched.setup(net, optimizer(net.parameters()))
    batches = launched.setup_dataloaders(loader(), use_distributed_sampler=shard)
    for batch in itertools.chain.from_iterable([batches] * epochs):
        stepper.zero_grad()
        launched.backward(loss(model, batch, launched.strategy))
        stepper.step()
    return weights(net)


def seen_in(front_end, loader, settings=None, epochs=1, shard=True, note=lambda batch: batch.tolist()):
    """What ``note`` makes of each batch that this worker trains on, without stand-ins."""
    seen = []

    def loss(model, batch, strategy):
        if not strategy.is_stand_in_batch:
            seen.append(note(batch))
        return loss_of(model, data(2)[:])

    train_with(front_end, loss, loader, settings, epochs=epochs, shard=shard)
    return seen


def warm_up(steps, scale=1.0):
    return lambda step: scale * min(1, (step + 1) / steps)


def distance(first, second):
    return math.sqrt(sum(float((first[name].double() - second[name].double()).square().sum()) for name in first))
