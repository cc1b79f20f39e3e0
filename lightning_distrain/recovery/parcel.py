"""Leaves out of a joiner's state the large tensors that it has already, and puts them back on its side."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.checksums import checksums

LARGE_BYTES = 1 << 16
_REFERENCE = "a tensor that the joiner has"


def is_large(value: object) -> bool:
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and value.nbytes >= LARGE_BYTES


def digest(tensor: Tensor) -> str:
    return f"{checksums({'': tensor})['']} {tensor.dtype} {list(tensor.shape)}"


def by_digest(values: Iterable[object]) -> dict[str, Tensor]:
    return {digest(each): each for each in values if is_large(each) and isinstance(each, Tensor)}


def without_known(state: Any, keys: Mapping[str, str]) -> Any:
    """Return a copy of the containers, with a reference in place of each tensor whose digest is in ``keys``."""

    def reference(value: Any) -> Any:
        key = keys.get(digest(value)) if keys and is_large(value) else None
        return value if key is None else {_REFERENCE: key, "strides": _dense_strides(value)}

    return _mapped(state, reference)


def with_known(state: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Reverse ``without_known``. The result has copies on the CPU, as the originals are about to be overwritten."""

    def tensor(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        own = tensors[value[_REFERENCE]].detach()
        return torch.empty_strided(own.shape, value["strides"], dtype=own.dtype, device="cpu").copy_(own)

    return _mapped(state, tensor)


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change the leaves. Unlike torch's ``tree_map``, it keeps the ``_metadata`` of a module's state."""
    if isinstance(value, dict) and _REFERENCE not in value:
        twin = copy.copy(value)
        for key, part in value.items():
            twin[key] = _mapped(part, change)
        return twin
    if type(value) in (list, tuple):
        return type(value)(_mapped(part, change) for part in value)
    return change(value)
