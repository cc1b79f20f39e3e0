"""Reduce tensors to a few numbers, which stay on the device until they are read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_distrain import foreach
from lightning_distrain.compression import working_dtype

_SKETCH_LENGTH = 64
_SMALL_TENSOR = 2048  # Copying so many entries takes less time than a call.


@torch.no_grad()
def total_norm(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    """Return the joint L2 norm of the tensors, each multiplied by its factor."""
    groups: dict[tuple[float, torch.dtype, torch.device], list[Tensor]] = {}
    for tensor, factor in terms:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        groups.setdefault((factor, values.dtype, values.device), []).append(values)
    norms = [
        torch.stack(torch._foreach_norm(tensors, 2, dtype=working_dtype(dtype))).norm().double() * abs(factor)
        for (factor, dtype, _), tensors in groups.items()
    ]
    return stacked(norms).norm()


@torch.no_grad()
def each_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors' L2 norms in at least float32, without converting the tensors first."""
    values = {index: each.coalesce().values() if each.is_sparse else each for index, each in enumerate(tensors)}
    norms: dict[int, Tensor] = {}
    for batch in foreach.batches(values):
        dtype = working_dtype(values[batch[0]].dtype)
        norms.update(zip(batch, torch._foreach_norm([values[index] for index in batch], 2, dtype=dtype), strict=True))
    return stacked([norms[index] for index in values])


def stacked(scalars: list[Tensor]) -> Tensor:
    """Stack scalars that may be on several devices, on the device of the first."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]) if scalars else torch.zeros(0)


def sums_are_finite(tensors: Iterable[Tensor]) -> bool:
    large, small = list[Tensor](), defaultdict[torch.dtype, list[Tensor]](list)
    for tensor in tensors:
        (small[tensor.dtype] if tensor.is_cpu and tensor.numel() <= _SMALL_TENSOR else large).append(tensor)
    large += map(torch._utils._flatten_dense_tensors, small.values())
    return bool(stacked([each.sum(dtype=working_dtype(each.dtype)) for each in large]).isfinite().all())


def sketches(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return a row of sums with fixed random signs for each tensor. It is linear, and about as long as the tensor."""
    rows = []
    for tensor in tensors:
        values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
        if missing := -len(values) % _SKETCH_LENGTH:
            values = torch.nn.functional.pad(values, (0, missing))
        values = values.view(len(values) // _SKETCH_LENGTH, _SKETCH_LENGTH)
        rows.append((values * _signs(len(values), values.device)).sum(0).to(device))
    return torch.stack(rows)


@cache
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float32)
