"""Fits this package's optimizer state in a checkpoint to a worker's part of the model. No unsent gradient is lost."""

import zlib
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.model_parallel.folder import fetched
from lightning_distrain.model_parallel.shard_spec import Piece, ShardSpec, spec_of

_BY_PARAMETER = ("residuals", "held", "pending", "settled")


def signature(comm: Communicator, specs: dict[str, ShardSpec]) -> list[Any]:
    """Return a value, which checkpoints store, that is equal for two jobs whose workers hold the same parts."""
    ways = [(name, spec.shape, spec.dim, spec.holders) for name, spec in specs.items()]
    return [comm.layout.kind, comm.layout.group_size, zlib.crc32(repr(ways).encode())]


def specs_of(group: GradientGroup) -> dict[str, ShardSpec]:
    return {name: spec_of(each.whole if isinstance(each, Piece) else each) for name, each in group.parameters.items()}


def fitted(saved: dict[str, Any], group: GradientGroup, comm: Communicator) -> dict[str, Any]:
    if "parts" not in saved and comm.mesh is None:
        return saved
    specs, part = specs_of(group), comm.place.part
    parts = [each for _, each in sorted(saved.get("parts", {0: saved}).items())]
    if saved.get("layout") == signature(comm, specs):
        own: dict[str, Any] = fetched(parts[part])
        return own

    def moved(*path: Any) -> dict[str, Tensor]:
        """Join the old parts of the tensors at ``path``, and return this worker's new parts by parameter name."""
        tables = parts
        for key in path:
            tables = [each[key] for each in tables]
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: _reshard(name, tables, parts, specs) for name in names}

    def replicas(*path: Any) -> list[dict[str, Any]]:
        workers = parts[0][path[0]]["workers"] if path else parts[0]["workers"]
        return [
            {key: each[key] for key in ("residual_share", "held_weight", "micro_batch", "passes") if key in each}
            | {key: moved(*path, "workers", index, key) for key in _BY_PARAMETER if key in each}
            for index, each in enumerate(workers)
        ]

    first = parts[0]
    state: dict[str, Any] = {"order": [], "warm_starts": {}}
    state |= {key: first[key] for key in ("compressor", "tuned", "rule", "total_weight") if key in first}
    if "workers" in first:
        state["workers"] = replicas()
    if (local := first.get("local_steps")) is not None:
        state["local_steps"] = {"steps": local["steps"], "layout": None, "warm_starts": {}} | {
            "velocities": moved("local_steps", "velocities"),
            "workers": replicas("local_steps"),
        }
    return state


def _reshard(
    name: str, tables: list[dict[str, Any]], parts: list[dict[str, Any]], specs: dict[str, ShardSpec]
) -> Tensor:
    whole = None
    for table, part in zip(tables, parts, strict=True):
        if name not in table:
            continue
        shape, dim, start, counts = part["cuts"][name] if "cuts" in part else (table[name].shape, None, 0, True)
        if name not in specs or specs[name].shape != tuple(shape):
            raise CheckpointError(
                f"The checkpoint has unsent gradients or changes for {name} {list(shape)}, "
                "but the optimizer has no such parameter."
            )
        whole = torch.zeros(shape, dtype=table[name].dtype) if whole is None else whole
        if counts:
            value = fetched(table[name])
            ShardSpec(tuple(shape), dim, start, 0 if dim is None else value.shape[dim]).put(value, whole)
    return specs[name].take(whole)
