"""Checksums by which workers compare their data without sending it."""

import dataclasses
import itertools
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_distrain.comm import wire

_SAMPLED = 64
_MOST_NODES = 20_000
_DEEPEST = 8
_FIELDS = 8


def leaves(sample: object, depth: int = _DEEPEST) -> Iterator[object]:
    """Yield the tensors, arrays, numbers and texts of a sample or a batch, also from inside its objects."""
    if isinstance(sample, Tensor | np.ndarray | str | bytes | numbers.Number | PurePath | None):
        yield sample
    elif hasattr(sample, "__array_interface__"):
        yield np.asarray(sample)
    elif isinstance(sample, list) and len(sample) > _FIELDS and all(type(each) in (int, float) for each in sample):
        yield repr(sample)  # One leaf for each token would be slow.
    elif depth:
        for part in _parts(sample):
            yield from leaves(part, depth - 1)


def checksum(leaf: object) -> int:
    """Return the checksum of all of a leaf's content."""
    if isinstance(leaf, Tensor):
        if leaf.is_nested or leaf.layout != torch.strided:
            leaf = leaf.to_padded_tensor(0) if leaf.is_nested else leaf.to_dense()
        return zlib.crc32(wire.as_bytes(leaf).cpu().numpy().data)
    if isinstance(leaf, np.ndarray):
        return zlib.crc32(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
    return zlib.crc32(leaf if isinstance(leaf, bytes) else str(leaf).encode(errors="replace"))


def size_of(leaf: object) -> int:
    """Estimate a leaf's bytes in memory."""
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    return leaf.nbytes if isinstance(leaf, np.ndarray) else len(leaf) if isinstance(leaf, str | bytes) else 8


def outline(value: object) -> int:
    """Return a checksum of evenly spaced parts of a data set's attributes or of a checkpoint, in bounded time."""
    total = 0
    for leaf in itertools.islice(_outline(value, _DEEPEST, set()), _MOST_NODES):
        total = zlib.crc32(checksum(leaf).to_bytes(4, "little"), total)
    return total


def spaced(length: int, count: int) -> range:
    """Return at most ``count`` evenly spaced indices."""
    return range(0, length, max(1, -(-length // count)))


def _outline(value: Any, depth: int, seen: set[int]) -> Iterator[object]:
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested):
            yield value.take(torch.tensor(spaced(value.numel(), _SAMPLED), dtype=torch.long, device=value.device))
    elif isinstance(value, np.ndarray):
        yield value.flat[list(spaced(value.size, _SAMPLED))]
    elif isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):
        yield PurePath(value).name  # Hosts keep the same files in different places.
    elif isinstance(value, str | bytes):
        yield value[:: spaced(len(value), 1 << 12).step]
    elif isinstance(value, numbers.Number | range | None):
        yield value
    else:
        yield type(value).__name__
        if depth and id(value) not in seen and not isinstance(value, nn.Module | type):
            is_long = isinstance(value, list | tuple)
            parts = (value[index] for index in spaced(len(value), _SAMPLED)) if is_long else _parts(value)
            for part in itertools.islice(parts, 16 * _SAMPLED):
                yield from _outline(part, depth - 1, seen | {id(value)})


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Mapping):
        return iter(value.values())
    if isinstance(value, list | tuple):
        return iter(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (getattr(value, entry.name, None) for entry in dataclasses.fields(value) if entry.compare)
    return iter(getattr(value, "__dict__", {}).values())


def plain(item: Any) -> Any:
    """Return a sampler's item with Python's own numbers and lists in place of tensors and arrays."""
    if isinstance(item, Tensor | np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, Sequence) and not isinstance(item, str | bytes):
        return (tuple if isinstance(item, tuple) else list)(map(plain, item))
    return item
