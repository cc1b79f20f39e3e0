"""Fits our part of a checkpoint to this worker, if the model was or is split. Nothing unsent is lost."""

import zlib
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.comm.communicator import Courier
from lightning_distrain.errors import CheckpointError
from lightning_distrain.gradients.group import Lane
from lightning_distrain.model_parallel.folder import fetched
from lightning_distrain.model_parallel.shard_spec import Cut, Piece, cut_of


def signature(courier: Courier, cuts: dict[str, Cut]) -> list[Any]:
    """Equal for two jobs whose workers hold the same parts. Checkpoints store it."""
    ways = [(name, cut.shape, cut.dim, cut.holders) for name, cut in cuts.items()]
    return [courier.layout.kind, courier.layout.group_size, zlib.crc32(repr(ways).encode())]


def cuts_of(lane: Lane) -> dict[str, Cut]:
    return {name: cut_of(each.whole if isinstance(each, Piece) else each) for name, each in lane.parameters.items()}


def fitted(saved: dict[str, Any], lane: Lane, courier: Courier) -> dict[str, Any]:
    if "parts" not in saved and courier.mesh is None:
        return saved
    cuts, part = cuts_of(lane), courier.place.part
    parts = [each for _, each in sorted(saved.get("parts", {0: saved}).items())]
    if saved.get("layout") == signature(courier, cuts):
        own: dict[str, Any] = fetched(parts[part])
        return own

    def moved(*path: Any) -> dict[str, Tensor]:
        """Tensors by parameter name, put together from the old parts and cut anew."""
        tables = parts
        for key in path:
            tables = [each[key] for each in tables]
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: _recut(name, tables, parts, cuts) for name in names}

    def replicas(*path: Any) -> list[dict[str, Any]]:
        workers = parts[0][path[0]]["workers"] if path else parts[0]["workers"]
        return [
            {key: each[key] for key in ("residual_share", "held_weight", "micro_batch") if key in each}
            | {key: moved(*path, "workers", index, key) for key in ("residuals", "held") if key in each}
            for index, each in enumerate(workers)
        ]

    first = parts[0]
    state: dict[str, Any] = {"order": [], "warm_starts": {}}
    state |= {key: first[key] for key in ("compressor", "tuned", "total_weight")}
    if "workers" in first:
        state["workers"] = replicas()
    if (local := first.get("local_steps")) is not None:
        state["local_steps"] = {"steps": local["steps"], "layout": None, "warm_starts": {}} | {
            "velocities": moved("local_steps", "velocities"),
            "workers": replicas("local_steps"),
        }
    return state


def _recut(name: str, tables: list[dict[str, Any]], parts: list[dict[str, Any]], cuts: dict[str, Cut]) -> Tensor:
    whole = None
    for table, part in zip(tables, parts, strict=True):
        if name not in table:
            continue
        shape, dim, start, counts = part["cuts"][name] if "cuts" in part else (table[name].shape, None, 0, True)
        if name not in cuts or cuts[name].shape != tuple(shape):
            raise CheckpointError(
                f"The checkpoint has unsent gradients or changes for {name} {list(shape)}, "
                "but the optimizer has no such parameter."
            )
        whole = torch.zeros(shape, dtype=table[name].dtype) if whole is None else whole
        if counts:
            value = fetched(table[name])
            Cut(tuple(shape), dim, start, 0 if dim is None else value.shape[dim]).put(value, whole)
    return cuts[name].take(whole)
