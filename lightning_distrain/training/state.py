"""What a checkpoint stores for an optimizer, under the key ``"distrain"`` of the optimizer's own state.

Everything is plain data keyed by parameter name. ``workers`` has one entry for each worker; the rest is replicated.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_distrain.comm.courier import Courier
from lightning_distrain.compression import build_compressor, describe_compressor, working_dtype
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CheckpointError
from lightning_distrain.log import log
from lightning_distrain.training.accumulation import add
from lightning_distrain.training.update import Update

KEY = "distrain"
FORMAT_VERSION = 1


def check_format(state: object) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint's lightning_distrain state has format version {version!r}, and this release reads "
            f"version {FORMAT_VERSION}. It is damaged, or a later release wrote it.",
            on_all_workers=True,
        )


def replicated_state(update: Update) -> dict[str, Any]:
    sync = update.lane.sync
    return {
        "format_version": FORMAT_VERSION,
        "updates": update.updates,
        "skipped": update.skipped,
        "compressor": None if sync.compressor is None else describe_compressor(sync.compressor),
        "order": list(sync.order),
        "total_weight": sync.unit,
        "warm_starts": _copy(sync.feedback.warm_starts),
    }


def whole_state(update: Update, courier: Courier) -> dict[str, Any]:
    """Every worker must call it. Only worker 0's result has ``workers``."""
    lane = update.lane
    own = {
        "residuals": _copy(lane.sync.feedback.residuals),
        "held": _copy(lane.local.held),
        "held_weight": lane.local.held_weight,
        "micro_batch": lane.micro_batch,
    }
    workers = courier.collect("the collection of residuals for a checkpoint", own)
    return replicated_state(update) | ({} if workers is None else {"workers": workers})


def restore(update: Update, state: Mapping[str, Any], config: DistributedConfig, courier: Courier) -> None:
    lane = update.lane
    compressor = lane.sync.compressor
    wants_default = config.gradient_compression and config.compressor is None and config.compression_threshold is None
    if wants_default and "name" in (state["compressor"] or {}):
        compressor = build_compressor(state["compressor"])
    if "workers" in state:
        own = _own_share(state["workers"], courier.rank, courier.world_size)
    else:
        own = {"residuals": {}, "held": {}, "held_weight": 0.0, "micro_batch": 0}
        if state["compressor"] is not None and courier.rank == 0:
            log.warning("The optimizer's state was saved without the compression residuals, which start from zero.")
    residuals, held = _placed(own["residuals"], lane.parameters), _placed(own["held"], lane.parameters)

    lane.close_window(applied=False)
    lane.sync.restore(state["order"], state["total_weight"], compressor)
    lane.sync.feedback.load(residuals, _fitting(state["warm_starts"], lane.parameters))
    lane.local.held, lane.local.held_weight = held, own["held_weight"]
    lane.micro_batch = own["micro_batch"]


def _own_share(workers: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    """On another number of workers, each takes the mean residual, and worker 0 takes the whole held sum."""
    if len(workers) == world_size:
        return workers[rank]
    holders = workers if rank == 0 else []
    return {
        "residuals": {name: total / len(workers) for name, total in _sum(workers, "residuals").items()},
        "held": _sum(holders, "held"),
        "held_weight": sum(worker["held_weight"] for worker in holders),
        "micro_batch": workers[0]["micro_batch"],
    }


def _sum(workers: list[dict[str, Any]], part: str) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for worker in workers:
        for name, tensor in worker[part].items():
            totals[name] = add(totals.get(name), tensor.clone())
    return totals


def _copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _placed(tensors: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise CheckpointError(
                f"The checkpoint has unsent gradients for {name} {list(tensor.shape)}, "
                "but the optimizer has no such parameter."
            )
    return {
        name: tensor.to(parameters[name].device, working_dtype(parameters[name].dtype), copy=True)
        for name, tensor in tensors.items()
    }


def _fitting(warm_starts: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to(parameter.device, working_dtype(parameter.dtype), copy=True)
        for name, tensor in warm_starts.items()
        if (parameter := parameters.get(name)) is not None and tensor.shape[1] == parameter.shape[1:].numel()
    }
