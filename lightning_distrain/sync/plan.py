"""Groups named tensors into buckets, each of which travels as one collective."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# Enough buckets that transfer starts early in backward, few enough that their latency does not count.
_TARGET_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 1 << 20
_LARGEST_BUCKET_BYTES = 25 << 20


def plan_buckets(tensors: Mapping[str, Tensor], is_encoded: Callable[[Tensor], bool]) -> list[tuple[str, ...]]:
    """Buckets of one dtype, device and kind. ``tensors`` and the buckets are in the order in which they are ready."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    capacity = min(max(total // _TARGET_BUCKETS, _SMALLEST_BUCKET_BYTES), _LARGEST_BUCKET_BYTES)
    filling: dict[tuple[torch.dtype, torch.device, bool], tuple[list[str], int]] = {}
    buckets = []
    for name, tensor in tensors.items():
        kind = (tensor.dtype, tensor.device, is_encoded(tensor))
        names, size = filling.pop(kind, ([], 0))
        names.append(name)
        if size + tensor.nbytes >= capacity:
            buckets.append(tuple(names))
        else:
            filling[kind] = (names, size + tensor.nbytes)
    buckets += [tuple(names) for names, _ in filling.values()]
    position = {name: index for index, name in enumerate(tensors)}
    return sorted(buckets, key=lambda names: position[names[-1]])
