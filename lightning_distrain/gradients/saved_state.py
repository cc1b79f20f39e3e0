"""What a checkpoint stores for an optimizer, under the key ``"distrain"`` of the optimizer's own state.

Everything is plain data keyed by parameter name. ``workers`` has one entry for each worker; the rest is replicated.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_distrain.checkpoint.schema import FORMAT_VERSION
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.compression import Compressor, built_in_compressor, describe_compressor
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.gradients import saved_window
from lightning_distrain.gradients.accumulation import add
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.residuals import on_cpu, own_residuals, restore_residuals
from lightning_distrain.log import log


def saved_compressor(description: Mapping[str, Any]) -> Compressor:
    """Return the built-in compressor that a checkpoint or another worker describes, and refuse any other code."""
    try:
        return built_in_compressor(description)
    except (ConfigurationError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The saved state's compressor is not a built-in one, and only your own config may name code. {error}",
            on_all_workers=True,
        ) from None


def replicated_state(update: OptimizerStep) -> dict[str, Any]:
    averager = update.group.averager
    return {
        "format_version": FORMAT_VERSION,
        "updates": update.updates,
        "skipped": update.skipped,
        "compressor": None if averager.compressor is None else describe_compressor(averager.compressor),
        "tuned": update.tuned,
        "rule": update.local and update.local.rule_state(update.group),
        "order": list(averager.order),
        "total_weight": averager.unit,
        "warm_starts": on_cpu(averager.feedback.warm_starts),
    }


def whole_state(update: OptimizerStep, comm: Communicator, steps_alone: bool, is_in_pass: bool) -> dict[str, Any]:
    """Return the replicated state, and on worker 0 also each worker's own. Every worker must call it."""
    group = update.group
    own = own_residuals(group.averager) | {
        "held": on_cpu(group.local.held),
        "held_weight": group.local.held_weight,
        "micro_batch": group.micro_batch,
        "rounding": [list(group.averager.order), group.averager.unit],
    }
    # All workers have the same settled gradients. With min_workers, the checkpoint owes their batches instead.
    with_settled = steps_alone or (comm.rank == 0 and not comm.job.is_elastic)
    own |= saved_window.own_part(group, with_settled, is_in_pass)
    workers = comm.gather_object("the collection of residuals for a checkpoint", own)
    return replicated_state(update) | ({} if workers is None else {"workers": workers})


def without_workers(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the replicated part of a ``whole_state``."""
    return {key: part for key, part in saved.items() if key not in ("workers", "local_steps")}


def restore(update: OptimizerStep, state: Mapping[str, Any], config: DistributedConfig, comm: Communicator) -> None:
    group = update.group
    compressor = group.averager.compressor
    wants_default = config.gradient_compression and config.compressor is None and config.compression_threshold is None
    if wants_default and "name" in (state["compressor"] or {}):
        compressor = saved_compressor(state["compressor"])
    workers = state.get("workers", [])
    if not workers and state["compressor"] is not None and comm.rank == 0:
        log.warning("The optimizer's state was saved without the compression residuals, which start from zero.")
    own = _own_window(workers, comm.rank, comm.world_size)
    held = group.placed(own["held"])

    group.close_window(applied=False)
    restore_residuals(group.averager, workers, state["warm_starts"], group)
    # Under local steps these differ between subgroups.
    order, total_weight = own.get("rounding", (state["order"], state["total_weight"]))
    group.averager.restore(order, total_weight, compressor)
    group.local.held, group.local.held_weight = held, own["held_weight"]
    group.micro_batch = own["micro_batch"]
    saved_window.restore(group, workers, comm.rank, comm.world_size)


def _own_window(workers: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    """Return this worker's saved accumulation window. If the number of workers differs, worker 0 gets the sum."""
    if len(workers) == world_size:
        return workers[rank]
    holders = workers if rank == 0 else []
    held: dict[str, Tensor] = {}
    for name, tensor in (entry for worker in holders for entry in worker["held"].items()):
        held[name] = add(held.get(name), tensor.clone())
    return {
        "held": held,
        "held_weight": sum(worker["held_weight"] for worker in holders),
        "micro_batch": workers[0]["micro_batch"] if workers else 0,
    }
