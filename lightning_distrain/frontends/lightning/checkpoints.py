"""Writes and reads checkpoints: one file, from worker 0, or a folder with a file from each part of the model."""

from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_distrain.checkpoint import files
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError
from lightning_distrain.model_parallel import folder, joining


def write_file(
    checkpoint: dict[str, Any],
    path: Any,
    storage_options: Any,
    checkpoint_io: Any,
    rank: int,
    comm: Communicator | None,
) -> bool:
    """Write one file from worker 0, atomically or through ``checkpoint_io``, and return whether it was written."""
    if comm is not None and comm.mesh is not None:
        checkpoint = joining.join(checkpoint, comm)

    def write() -> None:
        if (local := plain_path(path, checkpoint_io)) is not None and storage_options is None:
            files.replace_file(checkpoint, local, comm)
        else:
            checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    return files.write_on_first(path, write, comm, is_first=rank == 0)


def write_folder(
    checkpoint: dict[str, Any],
    path: Any,
    storage_options: Any,
    checkpoint_io: Any,
    rank: int,
    comm: Communicator | None,
) -> bool:
    from lightning_distrain.model_parallel import folder_writer

    if (local := plain_path(path, checkpoint_io)) is None or storage_options is not None or comm is None:
        raise CheckpointError(
            f"Could not write {path}: model_parallel.distributed_checkpoint needs running workers, a local path, "
            "and no CheckpointIO plugin or storage_options.",
            on_all_workers=True,
        )
    folder_writer.write_folder(checkpoint, local, comm)
    return comm.job.may_write


def read(path: Any, checkpoint_io: Any, weights_only: bool | None, parts: Collection[str] | None) -> Any:
    """Read a checkpoint. Under the keys in ``parts`` (None if unsplit), only this worker's part is needed."""
    local = plain_path(path, checkpoint_io)
    if local is not None and local.is_dir():
        return folder.read_folder(local, parts or (), weights_only)
    if local is not None and parts is not None and local.is_file():
        return files.load(local, weights_only, mmap=True)
    if local is not None and local.is_file():
        files.check_intact(local)
    # Left at None, Lightning would unpickle any path that starts with "http".
    with files.reading(path) if _is_torch_io(checkpoint_io) else nullcontext():
        return checkpoint_io.load_checkpoint(path, weights_only=weights_only is not False)


def _is_torch_io(checkpoint_io: Any) -> bool:
    return type(checkpoint_io).__name__ == "TorchCheckpointIO"


def plain_path(path: Any, checkpoint_io: Any) -> Path | None:
    """Return the path on this host, or None for a URL and for a ``CheckpointIO`` of the user's."""
    filesystem, local_path = url_to_fs(str(path))
    return Path(local_path) if _is_torch_io(checkpoint_io) and isinstance(filesystem, LocalFileSystem) else None
