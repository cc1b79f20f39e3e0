"""Reads a distributed checkpoint. torch's own index is a pickle, so the folder also has an index of plain data."""

import io
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.checkpoint import files
from lightning_distrain.comm import wire
from lightning_distrain.errors import CheckpointError
from lightning_distrain.model_parallel.joining import mapped

INDEX = "distrain.pt"
FORMAT_VERSION = 1
REFERENCE = "distrain-tensor:"
"""The prefix of the text that takes a tensor's place in the saved state. The tensor's key follows it."""


@dataclass
class Stored:
    """A tensor in the folder, of which a worker reads only the chunks that it needs."""

    folder: Path = field(compare=False)
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[dict[str, Any]]

    def clone(self) -> Tensor:
        return self._read([0] * len(self.shape), list(self.shape))

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        starts, sizes = [0] * len(self.shape), list(self.shape)
        starts[dim], sizes[dim] = start, length
        return self._read(starts, sizes)

    def _read(self, starts: list[int], sizes: list[int]) -> Tensor:
        result = torch.empty(sizes, dtype=self.dtype, device="cpu")
        for chunk in self.chunks:
            bounds = zip(starts, sizes, chunk["starts"], chunk["sizes"], strict=True)
            overlap = [(max(own, its), min(own + size, its + length)) for own, size, its, length in bounds]
            if all(low < high for low, high in overlap):
                here, there = (
                    tuple(slice(low - first, high - first) for (low, high), first in zip(overlap, origin, strict=True))
                    for origin in (starts, chunk["starts"])
                )
                result[here] = self._load(chunk)[there]
        return result

    def _load(self, chunk: dict[str, Any]) -> Tensor:
        path = self.folder / Path(chunk["file"]).name
        try:
            with open(path, "rb") as file:
                file.seek(chunk["offset"])
                tensor: Tensor = torch.load(io.BytesIO(file.read(chunk["length"])), "cpu", weights_only=True)
        except Exception as error:
            raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from None
        return tensor


def fetched(state: Any) -> Any:
    return mapped(state, lambda stored, _: stored.clone(), Stored)


def check_whole(folder: Path, tensors: dict[str, Any]) -> None:
    ends: dict[str, int] = {}
    for chunk in (chunk for tensor in tensors.values() for chunk in tensor["chunks"]):
        name = Path(chunk["file"]).name
        ends[name] = max(ends.get(name, 0), chunk["offset"] + chunk["length"])
    for name, end in ends.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < end:
            raise CheckpointError(
                f"{folder / name} is missing or cut short. A distributed checkpoint needs all of its files, on a file "
                "system that all hosts share."
            )


def read_folder(folder: Path, lazy: Collection[str] = (), weights_only: bool | None = None) -> dict[str, Any]:
    """Read a distributed checkpoint. Tensors under the top-level keys in ``lazy`` are left unread, as ``Stored``."""
    if not (folder / INDEX).is_file():
        raise CheckpointError(f"{folder} is a folder, but no distributed checkpoint of lightning_distrain: no {INDEX}.")
    index = files.load(folder / INDEX, weights_only)
    if index.get("format_version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {index.get('format_version')!r}, and this release reads {FORMAT_VERSION}."
        )
    check_whole(folder, index["tensors"])

    def resolve(text: str, path: tuple[Any, ...]) -> Any:
        if not text.startswith(REFERENCE) or (entry := index["tensors"].get(text.removeprefix(REFERENCE))) is None:
            return text
        stored = Stored(folder, tuple(entry["shape"]), wire.named_dtype(entry["dtype"]), entry["chunks"])
        return stored if path[0] in lazy else stored.clone()

    state: dict[str, Any] = mapped(index["state"], resolve, str)
    return state


def export_checkpoint(
    folder: str | os.PathLike[str], file: str | os.PathLike[str], *, weights_only: bool = True
) -> None:
    """Convert a distributed checkpoint to one ordinary file, such as ``load_from_checkpoint`` needs.

    It needs no workers, but enough memory for the whole state.

    Args:
        folder: A checkpoint that was saved with ``model_parallel.distributed_checkpoint``.
        file: The file to write. An existing file is replaced atomically.
        weights_only: Whether to read only tensors and plain data. Pass False only for a checkpoint that you trust.

    Raises:
        RuntimeError: If ``folder`` is not a distributed checkpoint, is incomplete or damaged, or has another format
            version; or if ``file`` is a folder.
        pickle.UnpicklingError: If ``weights_only`` is True and the checkpoint has more than plain data.

    Example:
        >>> export_checkpoint("checkpoints/last.ckpt", "whole.ckpt")
        >>> model = MyModule.load_from_checkpoint("whole.ckpt")
    """
    if (target := Path(file).expanduser()).is_dir():
        raise CheckpointError(f"{target} is a folder. Name the file to write.")
    files.replace_file(read_folder(Path(folder).expanduser(), (), weights_only), target, None)
