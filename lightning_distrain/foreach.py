"""Groups tensors for ``torch._foreach_*``, which on a GPU needs few launches only for tensors of one kind."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def batches(tensors: Mapping[Key, Tensor], most_bytes: float = math.inf) -> list[list[Key]]:
    """Return the keys in batches of one device and dtype. Only a batch of one tensor exceeds ``most_bytes``."""
    result: list[list[Key]] = []
    filling: dict[object, tuple[list[Key], int]] = {}
    for key, tensor in tensors.items():
        kind, nbytes = (tensor.device, tensor.dtype), tensor.numel() * tensor.itemsize
        keys, size = filling.get(kind, ([], 0))
        if not keys or size + nbytes > most_bytes:
            keys, size = [], 0
            result.append(keys)
        keys.append(key)
        filling[kind] = keys, size + nbytes
    return result


def zero_unless_(tensors: Sequence[Tensor], condition: Tensor) -> None:
    """Zero the tensors unless ``condition`` is true, without reading it. Unlike a product of floats, it clears NaN."""
    reals = (torch.view_as_real(each) if each.is_complex() else each for each in tensors)
    bits = [each.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[each.itemsize]) for each in reals]
    for positions in batches(dict(enumerate(bits))):
        torch._foreach_mul_([bits[each] for each in positions], condition.to(bits[positions[0]]))


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for positions in batches(dict(enumerate(targets))):
        torch._foreach_copy_([targets[each] for each in positions], [sources[each] for each in positions])
