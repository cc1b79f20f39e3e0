"""The norm of many tensors, for the metrics. It stays on the device until someone reads it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_distrain.compression import working_dtype


@torch.no_grad()
def total_norm(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    """Of the tensors, each times its factor."""
    groups: dict[tuple[float, torch.dtype, torch.device], list[Tensor]] = {}
    for tensor, factor in terms:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        groups.setdefault((factor, values.dtype, values.device), []).append(values)
    norms = [
        torch.stack(torch._foreach_norm(tensors, 2, dtype=working_dtype(dtype))).norm().double() * abs(factor)
        for (factor, dtype, _), tensors in groups.items()
    ]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm() if norms else torch.zeros(())
