"""Jobs whose time comes from a clock that the test moves."""

from types import SimpleNamespace

import pytest
import torch
import toy
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer
from lightning_distrain.comm import stopwatch

each_front_end = pytest.mark.parametrize("front_end", [*toy.FRONT_ENDS, "coordinator"])


class Clock:
    """Stands still but for ``spend``."""

    def __init__(self):
        self.now = 1000.0
        stopwatch.time = SimpleNamespace(time=self.read, perf_counter=self.read, process_time=lambda: 0.0)

    def read(self):
        return self.now

    def spend(self, seconds, result=None):
        self.now += seconds
        return result


def train(front_end, settings=None, loader=None, loss=toy.loss_of, epochs=2, evaluate=None, profile=False):
    """Returns what has ``get_metrics``, and the network."""
    loader, net = DataLoader(toy.data(), 2) if loader is None else loader, toy.network()
    if front_end == "trainer":
        trainer, module = toy.trainer(settings, max_epochs=epochs), toy.Module(net, loss=loss)
        trainer.strategy.enable_profiling() if profile else None
        if evaluate:
            module.validation_step = lambda batch: evaluate()
        trainer.fit(module, loader, DataLoader(toy.data(), 2) if evaluate else None)
        return trainer.strategy, net
    if front_end == "coordinator":
        face = DistributedTrainer(model := net, toy.sgd(net.parameters()), settings)
        loader, step = face.model.setup_dataloader(loader), face.training_step
    else:
        model, optimizer, loader, backward, face = toy.set_up(
            front_end, settings, net, toy.sgd(net.parameters()), loader
        )

        def step(value):
            optimizer.zero_grad()
            backward(value)
            optimizer.step()

    face.enable_profiling() if profile else None
    for _ in range(epochs):
        model.train()
        for batch in loader:
            step(loss(model, batch))
        with torch.no_grad():
            evaluate(model.eval()(batch[0])) if evaluate else None
    return face, net
