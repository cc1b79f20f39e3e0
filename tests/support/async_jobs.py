"""Asynchronous jobs whose result does not depend on timing."""

import time
from functools import partial

import torch
from torch import nn
from toy import rank

SAMPLES = 41


def asynchronous(period=1, momentum=0, **settings):
    inner = {key: settings.pop(key) for key in ("overlap", "max_staleness") if key in settings}
    inner |= {"outer_lr": 1, "outer_momentum": momentum}
    return {"sync_strategy": "asynchronous", "sync_frequency": period, "local_steps": inner, **settings}


class Counter(nn.Module):
    """A step on a batch adds 1 to the weight of each of its samples. Worker 0 is slow."""

    def __init__(self, pause=0.04):
        super().__init__()
        self.counts, self.pause, self.own = nn.Parameter(torch.zeros(SAMPLES, 100, dtype=torch.float64)), pause, []

    def forward(self, indices):
        time.sleep(self.pause * (rank() == 0))
        self.own += indices.tolist()
        return -self.counts[indices].sum()


def counted(model, batch):
    return model(batch[0])


unit_sgd = partial(torch.optim.SGD, lr=1)
