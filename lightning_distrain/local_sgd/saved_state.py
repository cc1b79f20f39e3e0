"""What a checkpoint stores of the local phase for one optimizer, beside the agreed weights."""

from typing import TYPE_CHECKING, Any

import torch

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CheckpointError
from lightning_distrain.gradients.group import Lane
from lightning_distrain.gradients.optimizer_step import Update
from lightning_distrain.gradients.residuals import on_cpu, own_residuals, restore_residuals
from lightning_distrain.local_sgd.local_sgd import LocalPhase

if TYPE_CHECKING:
    from lightning_distrain.engine.engine import Replica


def save(replica: "Replica", phase: LocalPhase, update: Update) -> dict[str, Any]:
    """While the agreed weights are shown. Every worker must call it; only worker 0's result is whole."""
    route, optimizer, agreed = phase.routes[update.lane], update.optimizer, phase.agreed
    names, config, scaler = _names_of(phase, update.lane), replica.in_force, replica.scaler
    own = route.own_state() | own_residuals(route.sync)
    own |= {
        "values": {name: tensor.cpu() for name, tensor in agreed.own.items() if name in names},
        "optimizer": replica.states.own_state(optimizer),
        "scaler": None if scaler is None else scaler.state_dict(),
        "updates": update.updates,
        "skipped": update.skipped,
    }
    outer = route.outer_state()
    try:
        workers = route.sync.courier.collect("the collection of the local steps' state for a checkpoint", own)
    except TypeError as error:
        raise CheckpointError(
            f"Under local steps, each worker's state of {type(optimizer).__name__} is saved, but {error}."
        ) from None
    return outer | {
        "layout": _layout(phase, config),
        "checksums": {name: checksum for name, checksum in agreed.sums.items() if name in names},
        "warm_starts": on_cpu(route.sync.feedback.warm_starts),
        "workers": workers or [],
    }


@torch.no_grad()
def restore(replica: "Replica", phase: LocalPhase, update: Update, state: dict[str, Any]) -> None:
    """``state`` is all of ours for the optimizer. If it has no local steps, they start from the loaded weights."""
    lane, config, scaler = update.lane, replica.in_force, replica.scaler
    route = phase.routes[lane]
    saved = state.get("local_steps") or {"steps": 0, "velocities": {}, "warm_starts": {}, "workers": []}
    # An optimizer's own state_dict() has neither key, and one worker may load it alone, as a newcomer does.
    is_loaded_by_all = ("workers" in state or "local_steps" in state) and not replica.courier.job.is_detached
    if phase.servers is None:
        route.settle()
    phase.agreed.forget(_names_of(phase, lane))
    phase.anchors.drop(lane.parameters)
    route.sync.restore((), 0.0, lane.sync.compressor)
    restore_residuals(route.sync, saved["workers"], saved["warm_starts"], lane)
    is_exact = saved["workers"] and saved["layout"] == _layout(phase, config)
    own = saved["workers"][route.sync.courier.rank] if is_exact else None
    (route.restore_together if is_loaded_by_all else route.restore)(saved, own)
    if own is None:
        return
    phase.agreed.load(own["values"], saved["checksums"])
    replica.states.load_own_state(update.optimizer, own["optimizer"])
    if scaler is not None and own["scaler"]:
        scaler.load_state_dict(own["scaler"])
    update.updates, update.skipped = own["updates"], own["skipped"]


def _names_of(phase: LocalPhase, lane: Lane) -> set[str]:
    """Buffers, and parameters of no optimizer, are stored with the first."""
    if lane is not next(iter(phase.routes)):
        return set(lane.parameters)
    elsewhere = {name for other in phase.routes if other is not lane for name in other.parameters}
    return phase.agreed.sums.keys() - elsewhere


def _layout(phase: LocalPhase, config: DistributedConfig) -> dict[str, Any]:
    """Each worker's own state fits only a run in which all this is the same."""
    return {
        "teams": list(map(list, phase.team.teams)),
        "asynchronous": phase.servers is not None,
        "period": config.sync_frequency or 1,
        "fragments": config.local_steps.fragments,
        "overlap": config.local_steps.overlap,
    }
