"""Writes a checkpoint so that it is whole or not there, and so that every worker learns which."""

import os
import uuid
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import CheckpointError


def write_checkpoint(
    checkpoint: dict[str, Any], path: Any, storage_options: Any, checkpoint_io: Any, rank: int, courier: Courier | None
) -> None:
    error = None
    if rank == 0:
        try:
            filesystem, local_path = url_to_fs(str(path))
            is_default_io = type(checkpoint_io).__name__ == "TorchCheckpointIO" and storage_options is None
            if is_default_io and isinstance(filesystem, LocalFileSystem):
                _replace_file(checkpoint, Path(local_path))
            else:
                checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        except Exception as caught:
            error = caught
    problem = None if error is None else f"{type(error).__name__}: {error}"
    if courier is not None:
        problem = courier.share("the writing of a checkpoint", problem)[0]
    if problem is not None:
        raise CheckpointError(f"Could not write the checkpoint {path}: {problem}", on_all_workers=True) from error


def _replace_file(checkpoint: dict[str, Any], path: Path) -> None:
    """Lightning's own writer goes through the temporary folder, and a move between file systems is not atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
