"""What a worker that joins takes from another, besides the state of modules and optimizers.

Unlike a checkpoint it is taken by one worker alone. The newcomer becomes a copy of it, without residuals.
"""

from typing import TYPE_CHECKING, Any

import torch

from lightning_distrain.errors import ReplicaError
from lightning_distrain.local_sgd.local_sgd import LocalPhase
from lightning_distrain.rng import random_state

if TYPE_CHECKING:
    from lightning_distrain.engine.engine import Replica


def capture(replica: "Replica") -> dict[str, Any]:
    return {
        "name": replica.name,
        "random": (random_state.capture(replica.courier.device), replica.random.is_independent),
        "occasions": dict(replica.occasions),
        "agreed": sorted(replica.reducer.agreed),
        "counters": [(lane.steps, lane.micro_batch) for lane in replica.lanes],
        "carried": [lane.local.carried for lane in replica.lanes],
        "loaders": {number: reader.report() for number, reader in replica.readers.items()},
        "habits": {} if replica.keeper is None else replica.keeper.deferral.bookkeeping.habits,
        "frozen": [name for lane in replica.lanes for name, each in lane.parameters.items() if not each.requires_grad],
        "local": _capture_phase(replica.local) if replica.local is not None and replica.local.is_on else None,
    }


@torch.no_grad()
def restore(replica: "Replica", saved: dict[str, Any]) -> None:
    """After the modules and optimizers have been loaded."""
    replica.refresh()
    if saved["name"] != replica.name or len(saved["counters"]) != len(replica.lanes):
        raise ReplicaError("This worker cannot join: its script is at another model or optimizer than the others.")
    restore_counts(replica, saved)
    replica.reducer.agreed.update(saved["agreed"])
    frozen = set(saved["frozen"])
    for number in saved["loaders"].keys() & replica.readers.keys():
        replica.readers[number].adopt(saved["loaders"][number])
    if replica.keeper is not None:
        replica.keeper.deferral.bookkeeping.habits = saved["habits"]
    for lane, counters, carried in zip(replica.lanes, saved["counters"], saved["carried"], strict=True):
        lane.steps, lane.micro_batch = counters
        lane.local.carried = {name: each.to(lane.parameters[name].device) for name, each in carried.items()}
        for name, parameter in lane.parameters.items():
            parameter.requires_grad_(name not in frozen)
    if replica.local is not None and saved["local"] is not None:
        _restore_phase(replica.local, saved["local"])
    replica.reducer.buffers.take_copy()
    replica.courier.job.has_state = True


def restore_counts(replica: "Replica", saved: dict[str, Any]) -> None:
    """Also just before the first batch, as the script's way there moves the generators and sets up loaders."""
    generators, replica.random.is_independent = saved["random"]
    if replica.random.is_independent:
        random_state.restore(generators, replica.courier.device)
    replica.occasions.clear()
    replica.occasions.update(saved["occasions"])


def _capture_phase(phase: LocalPhase) -> dict[str, Any]:
    shown = {"shown": (phase.agreed.own, phase.agreed.sums) if phase.agreed.is_shown else None}
    if phase.servers is not None:
        return shown | {"anchors": dict(phase.anchors), "job_step": phase.servers.job_step}
    routes = [
        (route.outer_state(), route.own_state(), route.sync.feedback.warm_starts) for route in phase.routes.values()
    ]
    return shown | {"routes": routes}


def _restore_phase(phase: LocalPhase, saved: dict[str, Any]) -> None:
    if phase.servers is not None:
        # The other's unpushed changes are its own to push.
        phase.servers.job_step = saved["job_step"]
        for name, parameter in (entry for lane in phase.routes for entry in lane.parameters.items()):
            parameter.copy_(saved["anchors"].get(name, parameter))
    for route, (outer, own, warm_starts) in zip(phase.routes.values(), saved.get("routes", ()), strict=False):
        route.restore(outer, own | {"weights": [0.0] * len(own["weights"])})
        placed = {name: start.to(route.lane.parameters[name].device) for name, start in warm_starts.items()}
        route.sync.feedback.load({}, placed)
    if saved["shown"] is not None:
        phase.agreed.load(*saved["shown"])
