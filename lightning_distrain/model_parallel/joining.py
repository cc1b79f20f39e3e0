"""Puts the state of a split model together on its group's first worker, as one process would have had it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.model_parallel.shard_spec import local_of, spec_of

Path = tuple[Any, ...]


class Own(dict[Any, Any]):
    """Entries that only this worker has. Joining merges those of all workers in the group."""


class Held(NamedTuple):
    """A tensor whose value is taken from the pipeline stage ``holder``."""

    tensor: Tensor
    holder: int


def mapped(node: Any, change: Callable[[Any, Path], Any], kinds: Any, path: Path = ()) -> Any:
    """Copy nested containers, applying ``change`` to the outermost nodes that are instances of ``kinds``."""
    if isinstance(node, kinds):
        return change(node, path)
    if isinstance(node, dict):
        twin = copy.copy(node)
        twin.update({key: mapped(each, change, kinds, (*path, key)) for key, each in node.items()})
        return twin
    if type(node) in (list, tuple):
        return type(node)(mapped(each, change, kinds, (*path, index)) for index, each in enumerate(node))
    return node


def settled(tensor: DTensor) -> DTensor:
    """Return the tensor with any partial sums added up over the workers."""
    return tensor.redistribute(placements=[Replicate()]) if tensor.placements[0].is_partial() else tensor


def with_holders(state: Any, comm: Communicator) -> Any:
    """Mark what only some stages of a pipeline have: tensors that are empty on the others, and optimizers' entries.

    It inspects the state itself, as the user may have converted the tensors or called ``state_dict`` themselves.
    """
    if comm.layout.kind != "pipeline" or comm.mesh is None:
        return state
    is_empty: dict[str, bool] = {}

    def note(node: Any, path: Path) -> Any:
        if isinstance(node, Tensor):
            is_empty[repr(path)] = not node.numel()
        return node

    state = mapped(_with_own_entries(state), note, Own | Tensor)
    stages = mesh_of(comm).group.all_gather_object("the comparison of the stages' state", is_empty)

    def mark(node: Any, path: Path) -> Any:
        empties = [each.get(repr(path)) for each in stages]
        return Held(node, empties.index(False)) if set(empties) == {True, False} else node

    return mapped(state, mark, Own | Tensor)


def _with_own_entries(node: Any) -> Any:
    if type(node) in (list, tuple):
        return type(node)(map(_with_own_entries, node))
    if not isinstance(node, dict) or isinstance(node, Own):
        return node
    twin = copy.copy(node)
    twin.update({key: _with_own_entries(each) for key, each in node.items()})
    if "param_groups" in node and isinstance(node.get("state"), dict):
        twin["state"] = Own(node["state"])
    return twin


@torch.no_grad()
def join(state: Any, comm: Communicator) -> Any:
    """Gather the whole state on worker 0's CPU, one tensor at a time. Every worker must call it."""
    group = mesh_of(comm).group

    def collect(node: Any, path: Path) -> Any:
        label = f"the collection of {'.'.join(map(str, path))}"
        if isinstance(node, Own):
            keys = group.all_gather_object(label, list(node))
            entries = {
                key: (group.gather_object(label, node[key] if rank == group.rank else None) or [None] * len(keys))[rank]
                for rank, its in enumerate(keys)
                for key in its
            }
            return dict(sorted(entries.items(), key=lambda entry: (isinstance(entry[0], str), entry[0])))
        if isinstance(node, DTensor):
            spec = spec_of(node := settled(node))
            if spec.dim is None:
                return local_of(node).cpu()
            shards = group.gather_object(label, local_of(node).detach().cpu())
            return None if shards is None else torch.cat(shards, spec.dim)
        copies = group.gather_object(label, node.tensor.detach().cpu() if node.holder == group.rank else None)
        return None if copies is None else copies[node.holder]

    whole = mapped(with_holders(state, comm), collect, Own | Held | DTensor) if comm.place.replica == 0 else state
    comm.barrier("the collection of a split model")
    return whole
