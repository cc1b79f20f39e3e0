"""Settings, models and data for tests of local steps."""

import pytest
import toy
from torch import nn
from torch.utils.data import IterableDataset


def local(period, rate=0.8, momentum=0.5, **settings):
    keys = ("start", "fragments", "overlap", "inner_lr_scale", "outer_optimizer")
    inner = {key: settings.pop(key) for key in keys if key in settings}
    return {
        "sync_frequency": period,
        "local_steps": {"outer_lr": rate, "outer_momentum": momentum, **inner},
        **settings,
    }


def isotropic(period, **settings):
    return local(period, 1.3, 0.6, outer_optimizer="isotropic", **settings)


RULES = {
    "averaging": local(3, 1, 0),
    "nesterov": local(5),
    "first phase": local(3, start=2),
    "streaming": local(4, fragments=2, overlap=2),
    "late merge": local(3, overlap=1, start=1),
    "isotropic": isotropic(3),
    "isotropic streaming": isotropic(4, fragments=2, overlap=2),
}
each_rule = pytest.mark.parametrize("settings", RULES.values(), ids=RULES)


class Stream(IterableDataset):
    def __iter__(self):
        return (toy.data(19)[index] for index in range(toy.rank(), 19, 3))


def normalised():
    return nn.Sequential(nn.BatchNorm1d(32, momentum=None), toy.network()).double()
