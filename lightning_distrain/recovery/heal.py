"""Captures and restores what a joiner takes from another worker, besides the state of modules and optimizers.

Unlike a checkpoint, it is captured by one worker alone. The joiner becomes a copy of that worker, without residuals.
"""

from typing import Any

import torch

from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.errors import ReplicaError
from lightning_distrain.recovery.bookkeeping import Bookkeeping
from lightning_distrain.replica.replica import Replica
from lightning_distrain.rng import random_state


def capture(replica: Replica, data: TrainingData, bookkeeping: Bookkeeping) -> dict[str, Any]:
    return {
        "name": data.keys.prefix,
        "random": (random_state.capture(replica.comm.device), data.random.is_independent),
        "keys": dict(data.keys.counts),
        "agreed": sorted(data.signals.agreed),
        "counters": [(group.steps, group.micro_batch) for group in replica.groups],
        "carried": [group.local.carried for group in replica.groups],
        "loaders": {number: reader.report() for number, reader in data.readers.items()},
        "habits": bookkeeping.habits,
        "frozen": [
            name for group in replica.groups for name, each in group.parameters.items() if not each.requires_grad
        ],
        "local": replica.local.state_for_joiner() if replica.local is not None and replica.local.is_on else None,
    }


@torch.no_grad()
def restore(replica: Replica, data: TrainingData, bookkeeping: Bookkeeping, saved: dict[str, Any]) -> None:
    """Load the result of ``capture``. The modules and optimizers must have been loaded already."""
    replica.refresh()
    if saved["name"] != data.keys.prefix or len(saved["counters"]) != len(replica.groups):
        raise ReplicaError("This worker cannot join: its script is at another model or optimizer than the others.")
    restore_counts(data, saved)
    data.signals.agreed.update(saved["agreed"])
    frozen = set(saved["frozen"])
    for number in saved["loaders"].keys() & data.readers.keys():
        data.readers[number].adopt(saved["loaders"][number])
    bookkeeping.habits = saved["habits"]
    for group, counters, carried in zip(replica.groups, saved["counters"], saved["carried"], strict=True):
        group.steps, group.micro_batch = counters
        group.local.carried = {name: each.to(group.parameters[name].device) for name, each in carried.items()}
        for name, parameter in group.parameters.items():
            parameter.requires_grad_(name not in frozen)
    if replica.local is not None and saved["local"] is not None:
        replica.local.load_as_joiner(saved["local"])
    replica.reducer.buffers.take_copy()
    replica.comm.job.has_state = True


def restore_counts(data: TrainingData, saved: dict[str, Any]) -> None:
    """Restore the generators and store key counts. Repeat it before the first batch, as the set-up changes them."""
    generators, data.random.is_independent = saved["random"]
    if data.random.is_independent:
        random_state.restore(generators, data.comm.device)
    data.keys.counts.clear()
    data.keys.counts.update(saved["keys"])
