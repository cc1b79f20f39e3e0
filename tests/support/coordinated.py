"""A hand-written loop around ``DistributedTrainer`` that calls ``restore``."""

import signal

import mortal
import toy
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer


def coordinated(settings, stop_at=None, extra=None):
    net = toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()), settings)
    loader, state = trainer.model.setup_dataloader(DataLoader(toy.data(), 2)), {"epoch": 0, "step": 0} | (extra or {})
    is_filled = trainer.restore(state)
    for epoch in range(state["epoch"], 2):
        state["epoch"] = epoch
        for batch in loader:
            if state["step"] == stop_at:
                mortal.die(signal.SIGTERM)
            trainer.training_step(toy.loss_of(net, batch))
            state["step"] += 1
    return toy.weights(net), (is_filled, state["step"])
