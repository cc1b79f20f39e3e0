"""Reduce many tensors to one number, which stays on the device until it is read."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_distrain.compression import working_dtype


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


def stacked(scalars: list[Tensor]) -> Tensor:
    """Stack scalars that may be on several devices, on the device of the first."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]) if scalars else torch.zeros(0)


def sums_are_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(stacked([each.sum(dtype=working_dtype(each.dtype)) for each in tensors]).isfinite().all())
