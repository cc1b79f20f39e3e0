"""Gives values to a split module that was built on the meta device."""

import itertools
from typing import cast

import torch
from torch import Tensor, nn

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.membership.layout import STAGE_SPEC
from lightning_distrain.model_parallel.shard_spec import like, local_of, spec_of

_RESETS = ("reset_parameters", "_reset_parameters")


@torch.no_grad()
def materialise(module: nn.Module, comm: Communicator) -> list[str]:
    """Allocate and initialise the tensors on the meta device. Return the names that no ``reset_parameters`` has set.

    Each layer is initialised whole on the CPU, and then split. So the values do not depend on the layout, and any
    initialiser works. On shards, each worker would draw the same numbers.
    """
    blank = {
        name: each for name, each in itertools.chain(module.named_parameters(), module.named_buffers()) if each.is_meta
    }
    if not blank:
        return []
    for tensor in blank.values():
        local = torch.empty_like(local_of(tensor), device=comm.device)
        _raw(local).fill_(_marker(_raw(local)))
        real = like(tensor, local)
        real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
        vars(real).update({key: value for key, value in vars(tensor).items() if key == STAGE_SPEC})
        torch.utils.swap_tensors(tensor, real)  # Tied parameters stay tied.
    seed = comm.all_gather_object("the seed of the initial weights", int(torch.randint(2**62, (), device="cpu")))[0]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        _reset(module, set(blank.values()))
    return [name for name, tensor in blank.items() if is_unset(local_of(tensor))]


def is_unset(local: Tensor) -> bool:
    raw = _raw(local)
    return bool((raw.isnan() if raw.is_floating_point() or raw.is_complex() else raw == _marker(raw)).any())


def _raw(tensor: Tensor) -> Tensor:
    """View a boolean tensor as bytes, which have room for the marker of unset values. Return others as they are."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def _marker(raw: Tensor) -> float:
    return torch.nan if raw.is_floating_point() or raw.is_complex() else torch.iinfo(raw.dtype).max


def _reset(module: nn.Module, blank: set[Tensor]) -> None:
    """Initialise the ``blank`` tensors by each module's ``reset_parameters``, children first as in a constructor."""
    for child in module.children():
        _reset(child, blank)
    reset = next((getattr(module, name) for name in _RESETS if callable(getattr(module, name, None))), None)
    if reset is None:
        return
    places = [
        (table, key, tensor)
        for each in module.modules()
        for table in (each._parameters, each._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]
    if blank.isdisjoint(tensor for *_, tensor in places):
        return
    wholes = {tensor: torch.empty(spec_of(tensor).shape, dtype=tensor.dtype) for *_, tensor in places}
    for table, key, tensor in places:
        spec_of(tensor).put(_raw(local_of(tensor)), _raw(wholes[tensor]))
        table[key] = wholes[tensor]  # type: ignore[assignment]
    try:
        reset()
        for table, key, tensor in places:
            if tensor in blank:
                _raw(local_of(tensor)).copy_(spec_of(tensor).take(_raw(cast(Tensor, table[key]))))
    finally:
        for table, key, tensor in places:
            table[key] = tensor  # type: ignore[assignment]
