"""Keeps a worker's large state on its own host, beside the checkpoint, instead of sending it to worker 0.

The files of the checkpoint ``a.ckpt`` are ``a.ckpt.workers/<optimizer>/<time of the save>/<rank>.pt``.
"""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_distrain.checkpoint import files, schema
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError
from lightning_distrain.log import log

SUFFIX = ".workers"
MOST_BYTES_SENT = 16 << 20
"""A smaller state is sent in a moment, and then the checkpoint stays one file."""


def store(comm: Communicator, checkpoint: Path, part: int, state: dict[str, Any]) -> str | None:
    """Write this worker's ``state`` and return the file, or None if it should be sent. Every worker must call it."""
    host = comm.job.placement.node_rank
    first_host, number = comm.all_gather_object("the workers' files of a checkpoint", (host, time.time_ns()))[0]
    if host == first_host or sum(x.nbytes for x in tree_leaves(state) if isinstance(x, Tensor)) <= MOST_BYTES_SENT:
        return None
    path = _folder_of(checkpoint) / str(part) / str(int(number)) / f"{comm.rank}.pt"
    try:
        files.replace_file(state, path, None)
    except (OSError, RuntimeError) as error:
        log.warning(f"Worker {comm.rank} sends its state to worker 0, as it could not write {path}: {error}")
        return None
    # The latest earlier save stays, because worker 0 may yet fail to replace that checkpoint.
    for earlier in sorted(set(path.parent.parent.iterdir()) - {path.parent})[:-1]:
        shutil.rmtree(earlier, ignore_errors=True)
    return str(path)


def load(file: str) -> dict[str, Any] | None:
    """Return the state that ``store`` wrote, or None if it is missing or damaged on this host."""
    try:
        files.check_intact(Path(file))
        return files.load(Path(file))
    except (OSError, CheckpointError):
        return None


def remove(checkpoint: Path) -> None:
    shutil.rmtree(_folder_of(checkpoint), ignore_errors=True)


def look_beside(checkpoint: Path, content: Mapping[str, Any]) -> None:
    """Point a loaded checkpoint to the files beside it, in case both have been moved since the save."""
    for optimizer in content.get("optimizer_states", content.values()):
        ours = optimizer.get(schema.KEY, {}) if isinstance(optimizer, dict) else {}
        for worker in ours.get("local_steps", {}).get("workers", ()):
            moved = _folder_of(checkpoint).joinpath(*Path(worker.get("file", "")).parts[-3:])
            if moved.is_file():
                worker["file"] = str(moved)


def _folder_of(checkpoint: Path) -> Path:
    return checkpoint.absolute().with_name(checkpoint.name + SUFFIX)
