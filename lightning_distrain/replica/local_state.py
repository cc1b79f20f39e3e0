"""Saves and loads one optimizer's state of local steps, which a checkpoint stores beside the averaged weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_distrain.checkpoint import worker_files
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CheckpointError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.residuals import on_cpu, own_residuals, restore_residuals
from lightning_distrain.local_sgd.local_sgd import LocalSGD
from lightning_distrain.local_sgd.outer.rule import rule_of_format_1
from lightning_distrain.log import log
from lightning_distrain.replica.replica import Replica


def save(
    replica: Replica, local: LocalSGD, update: OptimizerStep, own_optimizer: object, path: Path | None
) -> dict[str, Any]:
    """Gather the state on worker 0. Every worker must call it, with the averaged weights swapped in.

    If the checkpoint's ``path`` is known, the workers of other hosts may keep their parts in files beside it.
    """
    policy, optimizer, averaged = local.policies[update.group], update.optimizer, local.averaged
    names, config, scaler = _names_of(local, update.group), replica.in_force, replica.scaler
    own = policy.own_state() | own_residuals(policy.averager)
    own |= {
        "values": {name: tensor.cpu() for name, tensor in averaged.own.items() if name in names},
        "optimizer": own_optimizer,
        "scaler": None if scaler is None else scaler.state_dict(),
        "updates": update.updates,
        "skipped": update.skipped,
    }
    outer, number = policy.outer_state(), list(local.policies).index(update.group)
    if file := worker_files.store(replica.comm, path, number, own):
        own = {"file": file, "residuals": {}, "residual_share": own["residual_share"]}
    try:
        workers = policy.averager.comm.gather_object("the collection of the local steps' state for a checkpoint", own)
    except TypeError as error:
        raise CheckpointError(
            f"Under local steps, each worker's state of {type(optimizer).__name__} is saved, but {error}."
        ) from None
    return outer | {
        "layout": _layout(local, config),
        "checksums": {name: checksum for name, checksum in averaged.sums.items() if name in names},
        "warm_starts": on_cpu(policy.averager.feedback.warm_starts),
        "workers": workers or [],
    }


@torch.no_grad()
def restore(
    replica: Replica,
    local: LocalSGD,
    update: OptimizerStep,
    state: dict[str, Any],
    load_optimizer: Callable[[Optimizer, dict[str, Any]], None],
) -> None:
    """Load the local steps from our entry ``state``. If it has none, start them from the loaded weights."""
    group, config, scaler = update.group, replica.in_force, replica.scaler
    policy = local.policies[group]
    saved = state.get("local_steps") or {"steps": 0, "velocities": {}, "warm_starts": {}, "workers": []}
    # An optimizer's own state_dict() has neither key, and one worker may load it alone, as a joiner does.
    is_loaded_by_all = ("workers" in state or "local_steps" in state) and not replica.comm.job.is_detached
    policy.finish_collectives()
    # A state with all workers' parts shows whether it was under local steps. Any other is taken to have been.
    if "rule" not in state and ("local_steps" in state or "workers" not in state):
        state = state | {"rule": rule_of_format_1(update.optimizer, len(local.subgroup.subgroups))}
    policy.restore_rule(state.get("rule"))
    local.averaged.forget(_names_of(local, group))
    local.anchors.drop(group.parameters)
    policy.averager.restore((), 0.0, group.averager.compressor)
    workers, own = saved["workers"], None
    if "layout" in saved and saved["layout"] == _layout(local, config):
        workers, own = _with_own_file(workers, policy.averager.comm, is_loaded_by_all)
    restore_residuals(policy.averager, workers, saved["warm_starts"], group)
    (policy.restore_together if is_loaded_by_all else policy.restore)(saved, own)
    if own is None:
        return
    local.averaged.load(own["values"], saved["checksums"])
    load_optimizer(update.optimizer, own["optimizer"])
    if scaler is not None and own["scaler"]:
        scaler.load_state_dict(own["scaler"])
    update.updates, update.skipped = own["updates"], own["skipped"]


def _with_own_file(
    workers: list[dict[str, Any]], comm: Communicator, is_loaded_by_all: bool
) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """Return the workers' entries with this one's read from its file, and that entry unless any file is missing."""
    # Only worker 0's result of a save has entries, and each worker may be loading its own result.
    own = entry = workers[comm.rank] if workers else None
    if not is_loaded_by_all:
        return workers, None if any("file" in each for each in workers) else own
    lack = None
    if entry is not None and "file" in entry:
        if (own := worker_files.load(entry["file"])) is None:
            lack = f"worker {comm.rank}'s file {entry['file']} is missing or damaged on its host"
        else:
            workers = [own if each is entry else each for each in workers]
    lacks = comm.job.retry_on_reconfigure(lambda: comm.all_gather_object("the search for the workers' files", lack))
    if not any(lacks):
        return workers, own
    if comm.rank == 0:
        log.warning(
            f"The resume is not exact, as {next(filter(None, lacks))}. "
            "All workers go on from the averaged weights and worker 0's optimizer state."
        )
    return workers, None


def _names_of(local: LocalSGD, group: GradientGroup) -> set[str]:
    """Return the names saved with this group. The first group also gets buffers and parameters of no optimizer."""
    if group is not next(iter(local.policies)):
        return set(group.parameters)
    elsewhere = {name for other in local.policies if other is not group for name in other.parameters}
    return local.averaged.sums.keys() - elsewhere


def _layout(local: LocalSGD, config: DistributedConfig) -> dict[str, Any]:
    """Return the settings that must be unchanged for each worker's own saved state to be loaded."""
    return {
        "teams": list(map(list, local.subgroup.subgroups)),
        "asynchronous": local.is_asynchronous,
        "period": config.sync_frequency or 1,
        "fragments": config.local_steps.fragments,
        "overlap": config.local_steps.overlap,
    }
