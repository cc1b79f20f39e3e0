"""What a checkpoint stores for an optimizer, under the key ``"distrain"`` of the optimizer's own state.

Everything is plain data keyed by parameter name. ``workers`` has one entry for each worker; the rest is replicated.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_distrain.comm.communicator import Courier
from lightning_distrain.compression import Compressor, built_in_compressor, describe_compressor
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.gradients.accumulation import add
from lightning_distrain.gradients.optimizer_step import Update
from lightning_distrain.gradients.residuals import on_cpu, own_residuals, restore_residuals
from lightning_distrain.log import log

KEY = "distrain"
FORMAT_VERSION = 2


def check_format(state: object) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"The checkpoint's lightning_distrain state has format version {version!r}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}. It is damaged, or a later release wrote it.",
            on_all_workers=True,
        )


def saved_compressor(description: Mapping[str, Any]) -> Compressor:
    """Return the built-in compressor that a checkpoint or another worker describes. They can name no other code."""
    try:
        return built_in_compressor(description)
    except (ConfigurationError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The saved state's compressor is not a built-in one, and only your own config may name code. {error}",
            on_all_workers=True,
        ) from None


def replicated_state(update: Update) -> dict[str, Any]:
    sync = update.lane.sync
    return {
        "format_version": FORMAT_VERSION,
        "updates": update.updates,
        "skipped": update.skipped,
        "compressor": None if sync.compressor is None else describe_compressor(sync.compressor),
        "tuned": update.tuned,
        "order": list(sync.order),
        "total_weight": sync.unit,
        "warm_starts": on_cpu(sync.feedback.warm_starts),
    }


def whole_state(update: Update, courier: Courier) -> dict[str, Any]:
    """Every worker must call it. Only worker 0's result has ``workers``."""
    lane = update.lane
    own = own_residuals(lane.sync) | {
        "held": on_cpu(lane.local.held),
        "held_weight": lane.local.held_weight,
        "micro_batch": lane.micro_batch,
        "rounding": [list(lane.sync.order), lane.sync.unit],
    }
    workers = courier.collect("the collection of residuals for a checkpoint", own)
    return replicated_state(update) | ({} if workers is None else {"workers": workers})


def without_workers(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the replicated part of a ``whole_state``."""
    return {key: part for key, part in saved.items() if key not in ("workers", "local_steps")}


def restore(update: Update, state: Mapping[str, Any], config: DistributedConfig, courier: Courier) -> None:
    lane = update.lane
    compressor = lane.sync.compressor
    wants_default = config.gradient_compression and config.compressor is None and config.compression_threshold is None
    if wants_default and "name" in (state["compressor"] or {}):
        compressor = saved_compressor(state["compressor"])
    workers = state.get("workers", [])
    if not workers and state["compressor"] is not None and courier.rank == 0:
        log.warning("The optimizer's state was saved without the compression residuals, which start from zero.")
    own = _own_window(workers, courier.rank, courier.world_size)
    held = lane.placed(own["held"])

    lane.close_window(applied=False)
    restore_residuals(lane.sync, workers, state["warm_starts"], lane)
    # Under local steps these differ between teams.
    order, total_weight = own.get("rounding", (state["order"], state["total_weight"]))
    lane.sync.restore(order, total_weight, compressor)
    lane.local.held, lane.local.held_weight = held, own["held_weight"]
    lane.micro_batch = own["micro_batch"]


def _own_window(workers: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    """On another number of workers, worker 0 takes the whole held sum."""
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
