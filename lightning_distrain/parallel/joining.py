"""Puts the state of a split model together on its group's first worker, as one process would have had it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_distrain.comm.courier import Courier
from lightning_distrain.parallel.cuts import cut_of, local_of

HOLDER = "_distrain_holder"
"""On an entry of a pipeline's ``state_dict``: the stage whose value counts."""
Path = tuple[Any, ...]


class Own(dict[Any, Any]):
    """Plain data that only this worker has. The whole has the entries of all."""


def mapped(node: Any, change: Callable[[Any, Path], Any], kinds: Any, path: Path = ()) -> Any:
    """A copy of the containers, with ``change`` applied to the outermost nodes of those kinds."""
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
    """Without sums that are still spread over the workers."""
    return tensor.redistribute(placements=[Replicate()]) if tensor.placements[0].is_partial() else tensor


@torch.no_grad()
def join(state: Any, courier: Courier) -> Any:
    """Every worker must call it, and only worker 0's result is whole. Tensors go to its CPU one at a time."""
    assert courier.mesh is not None
    group = courier.mesh.group

    def collect(node: Any, path: Path) -> Any:
        label = f"the collection of {'.'.join(map(str, path))}"
        if isinstance(node, Own):
            keys = group.share(label, list(node))
            entries = {
                key: (group.collect(label, node[key] if rank == group.rank else None) or [None] * len(keys))[rank]
                for rank, its in enumerate(keys)
                for key in its
            }
            return dict(sorted(entries.items()))
        if isinstance(node, DTensor):
            cut = cut_of(node := settled(node))
            if cut.dim is None:
                return local_of(node).cpu()
            shards = group.collect(label, local_of(node).detach().cpu())
            return None if shards is None else torch.cat(shards, cut.dim)
        if (holder := getattr(node, HOLDER, None)) is None:
            return node
        copies = group.collect(label, node.detach().cpu() if holder == group.rank else None)
        return None if copies is None else copies[holder]

    whole = mapped(state, collect, Own | Tensor) if courier.place.replica == 0 else state
    courier.barrier("the collection of a split model")
    return whole
