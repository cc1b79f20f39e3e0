"""Keeps a worker's large state on its own host, beside the checkpoint, instead of sending it to worker 0.

The files of the checkpoint ``a.ckpt`` are ``a.ckpt.workers/<optimizer>/<time of the save>/<rank>.pt``.
"""

import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_distrain.checkpoint import files, schema
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError
from lightning_distrain.log import log

_SUFFIX = ".workers"
MOST_BYTES_SENT = 16 << 20
"""A smaller state is sent in a moment, and then the checkpoint stays one file."""


def store(comm: Communicator, checkpoint: Path | None, optimizer: int, state: dict[str, Any]) -> str | None:
    """Write this worker's ``state`` and return the file, or None if it should be sent. Every worker must call it."""
    host, folder = comm.job.placement.host_id, None if checkpoint is None else _folder_of(checkpoint) / str(optimizer)
    # Clocks differ between hosts, and this save must come after the earlier ones on all of them.
    earliest = max([time.time_ns(), *(int(each.name) + 1 for each in (_numbered(folder) if folder else ()))])
    hosts, numbers = zip(*comm.all_gather_object("the workers' files of a checkpoint", (host, earliest)), strict=True)
    size = sum(each.nbytes for each in tree_leaves(state) if isinstance(each, Tensor))
    if folder is None or host == hosts[0] or size <= MOST_BYTES_SENT:
        return None
    path = folder / str(int(max(numbers))) / f"{comm.rank}.pt"
    try:
        files.replace_file(state, path, None)
    except (OSError, RuntimeError) as error:
        log.warning(f"Worker {comm.rank} sends its state to worker 0, as it could not write {path}: {error}")
        return None
    return str(path)


def load(file: str) -> dict[str, Any] | None:
    """Return the state that ``store`` wrote, or None if it is missing or damaged on this host."""
    try:
        files.check_intact(Path(file))
        return files.load(Path(file))
    except (OSError, CheckpointError):
        return None


def keep_latest_save(checkpoint: Path) -> None:
    """Delete the files of all but the latest save to this path."""
    for folder in _numbered(_folder_of(checkpoint)):
        for save in _numbered(folder)[:-1]:
            shutil.rmtree(save, ignore_errors=True)


def keep_latest_steps(folder: Path, prefix: str, count: int) -> None:
    """Delete the files of the checkpoints ``<prefix><step>.ckpt``, except the ``count`` with the highest steps."""
    steps = {path: path.name.removeprefix(prefix).partition(".")[0] for path in folder.glob(f"{prefix}*.ckpt{_SUFFIX}")}
    for _, path in sorted((int(step), path) for path, step in steps.items() if step.isdecimal())[:-count]:
        shutil.rmtree(path, ignore_errors=True)


def remove(checkpoint: Path) -> None:
    shutil.rmtree(_folder_of(checkpoint), ignore_errors=True)


def look_beside(checkpoint: Path, optimizers: Iterable[object]) -> None:
    """Point the optimizers' loaded states to the files beside the checkpoint, in case both have been moved."""
    for optimizer in optimizers:
        match optimizer:
            case {schema.KEY: {"format_version": _, "local_steps": {"workers": workers}}}:
                for worker in (each for each in workers if "file" in each):
                    # The folder may have its old name, if this is a copy that another host has handed over.
                    parts = Path(worker["file"]).parts
                    places = _folder_of(checkpoint).joinpath(*parts[-3:]), checkpoint.parent.joinpath(*parts[-4:])
                    worker["file"] = str(next(filter(Path.is_file, places), worker["file"]))


def _folder_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(checkpoint.name + _SUFFIX)


def _numbered(folder: Path) -> list[Path]:
    """Return the entries that are named by a number, in its order."""
    try:
        return sorted((each for each in folder.iterdir() if each.name.isdecimal()), key=lambda each: int(each.name))
    except OSError:
        return []
