"""What a worker that joins takes from another, besides the state of modules and optimizers.

Unlike a checkpoint it is taken by one worker alone. The newcomer becomes a copy of it, without residuals.
"""

from typing import TYPE_CHECKING, Any

import torch

from lightning_distrain.errors import ReplicaError
from lightning_distrain.local_sgd.local_sgd import LocalSGD
from lightning_distrain.rng import random_state

if TYPE_CHECKING:
    from lightning_distrain.engine.engine import Replica


def capture(replica: "Replica") -> dict[str, Any]:
    return {
        "name": replica.name,
        "random": (random_state.capture(replica.comm.device), replica.random.is_independent),
        "occasions": dict(replica.store_key_counts),
        "agreed": sorted(replica.reducer.agreed),
        "counters": [(group.steps, group.micro_batch) for group in replica.groups],
        "carried": [group.local.carried for group in replica.groups],
        "loaders": {number: reader.report() for number, reader in replica.readers.items()},
        "habits": {} if replica.recovery is None else replica.recovery.deferral.bookkeeping.habits,
        "frozen": [
            name for group in replica.groups for name, each in group.parameters.items() if not each.requires_grad
        ],
        "local": _capture_local(replica.local) if replica.local is not None and replica.local.is_on else None,
    }


@torch.no_grad()
def restore(replica: "Replica", saved: dict[str, Any]) -> None:
    """After the modules and optimizers have been loaded."""
    replica.refresh()
    if saved["name"] != replica.name or len(saved["counters"]) != len(replica.groups):
        raise ReplicaError("This worker cannot join: its script is at another model or optimizer than the others.")
    restore_counts(replica, saved)
    replica.reducer.agreed.update(saved["agreed"])
    frozen = set(saved["frozen"])
    for number in saved["loaders"].keys() & replica.readers.keys():
        replica.readers[number].adopt(saved["loaders"][number])
    if replica.recovery is not None:
        replica.recovery.deferral.bookkeeping.habits = saved["habits"]
    for group, counters, carried in zip(replica.groups, saved["counters"], saved["carried"], strict=True):
        group.steps, group.micro_batch = counters
        group.local.carried = {name: each.to(group.parameters[name].device) for name, each in carried.items()}
        for name, parameter in group.parameters.items():
            parameter.requires_grad_(name not in frozen)
    if replica.local is not None and saved["local"] is not None:
        _restore_local(replica.local, saved["local"])
    replica.reducer.buffers.take_copy()
    replica.comm.job.has_state = True


def restore_counts(replica: "Replica", saved: dict[str, Any]) -> None:
    """Also just before the first batch, as the script's way there moves the generators and sets up loaders."""
    generators, replica.random.is_independent = saved["random"]
    if replica.random.is_independent:
        random_state.restore(generators, replica.comm.device)
    replica.store_key_counts.clear()
    replica.store_key_counts.update(saved["occasions"])


def _capture_local(local: LocalSGD) -> dict[str, Any]:
    shown = {"shown": (local.averaged.own, local.averaged.sums) if local.averaged.is_swapped_in else None}
    if local.servers is not None:
        return shown | {"anchors": dict(local.anchors), "job_step": local.servers.job_step}
    policies = [
        (policy.outer_state(), policy.own_state(), policy.averager.feedback.warm_starts)
        for policy in local.policies.values()
    ]
    return shown | {"routes": policies}


def _restore_local(local: LocalSGD, saved: dict[str, Any]) -> None:
    if local.servers is not None:
        # The other's unpushed changes are its own to push.
        local.servers.job_step = saved["job_step"]
        for name, parameter in (entry for group in local.policies for entry in group.parameters.items()):
            parameter.copy_(saved["anchors"].get(name, parameter))
    for policy, (outer, own, warm_starts) in zip(local.policies.values(), saved.get("routes", ()), strict=False):
        policy.restore(outer, own | {"weights": [0.0] * len(own["weights"])})
        placed = {name: start.to(policy.group.parameters[name].device) for name, start in warm_starts.items()}
        policy.averager.feedback.load({}, placed)
    if saved["shown"] is not None:
        local.averaged.load(*saved["shown"])
