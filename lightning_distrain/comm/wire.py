"""Serialise plain data to bytes and back. Unlike with pickle, reading a message never runs code.

A message is the length of a JSON text (8 bytes, little-endian), that text, then the raw bytes of its tensors.
"""

import json
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 1 << 16


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes in row-major order, as a view if it is contiguous."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Any) -> Tensor:
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype).view(shape)


def byte_tensor(data: bytes | memoryview) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype.")
    return dtype


def dumps(value: object, apart: list[Tensor] | None = None) -> bytes:
    """Serialise scalars, text, bytes, paths, arrays, tensors and built-in containers, or raise ``TypeError``.

    If ``apart`` is given, the bytes of large tensors are appended to it instead of being copied into the message.
    """
    blobs: list[bytes] = []

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(data)

    def flatten(node: Any) -> object:
        kind = type(node)
        if node is None or kind in (bool, int, float, str):
            return node
        if kind in (list, tuple, set):
            return [kind.__name__, *map(flatten, node)]
        if kind is dict:
            return ["dict", *(flatten(part) for pair in node.items() for part in pair)]
        if kind is bytes:
            return ["bytes", blob(node)]
        if isinstance(node, PurePath):
            return ["path", str(node)]
        if isinstance(node, Tensor) and node.is_sparse:
            node = node.coalesce()
            return ["sparse", flatten(node.indices()), flatten(node.values()), flatten(tuple(node.shape))]
        if isinstance(node, Tensor) and apart is not None and node.nbytes >= _LARGE_BYTES:
            apart.append(as_bytes(node).cpu())
            return ["apart", node.nbytes, dtype_name(node.dtype), list(node.shape)]
        if isinstance(node, Tensor):
            data = as_bytes(node).cpu().numpy().tobytes()
            return ["tensor", blob(data), dtype_name(node.dtype), list(node.shape)]
        if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufcUS":
            shape = list(node.shape) if isinstance(node, np.ndarray) else None
            return ["array", blob(node.tobytes()), node.dtype.str, shape]
        raise TypeError(f"{kind.__module__}.{kind.__qualname__} is not plain data")

    text = json.dumps(flatten(value), separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def loads(message: bytes, fetch: Callable[[int], Tensor] | None = None) -> Any:
    """Deserialise a message, with tensors on the CPU. ``fetch(length)`` returns the next entry of ``apart``."""
    view = memoryview(message)
    position = 8 + int.from_bytes(view[:8], "little")
    tree = json.loads(bytes(view[8:position]))

    def blob(length: int) -> memoryview:
        nonlocal position
        position += length
        return view[position - length : position]

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind == "bytes":
            return bytes(blob(parts[0]))
        if kind == "tensor":
            return from_bytes(byte_tensor(blob(parts[0])), named_dtype(parts[1]), parts[2])
        if kind == "apart" and fetch is not None:
            return from_bytes(fetch(parts[0]), named_dtype(parts[1]), parts[2])
        if kind == "array":
            array = np.frombuffer(bytearray(blob(parts[0])), dtype=parts[1])
            return array[0] if parts[2] is None else array.reshape(parts[2])
        items = [build(part) for part in parts]
        if kind == "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        if kind == "path":
            return Path(items[0])
        if kind == "sparse":
            return torch.sparse_coo_tensor(*items, check_invariants=True)
        return {"list": list, "tuple": tuple, "set": set}[kind](items)

    return build(tree)
