"""Writes a checkpoint from worker 0, by the strategy's ``CheckpointIO`` or atomically."""

from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_distrain.comm.courier import Courier
from lightning_distrain.training.recovery import files


def write_checkpoint(
    checkpoint: dict[str, Any], path: Any, storage_options: Any, checkpoint_io: Any, rank: int, courier: Courier | None
) -> None:
    def write() -> None:
        filesystem, local_path = url_to_fs(str(path))
        is_default_io = type(checkpoint_io).__name__ == "TorchCheckpointIO" and storage_options is None
        if is_default_io and isinstance(filesystem, LocalFileSystem):
            files.replace_file(checkpoint, Path(local_path), courier)
        else:
            checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    files.write_on_first(path, write, courier, is_first=rank == 0)
