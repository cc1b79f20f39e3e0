"""Writes a checkpoint whole or not at all, and reads one without running its code."""

import errno
import os
import pickle
import struct
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError


def write_on_first(path: object, write: Callable[[], None], comm: Communicator | None, is_first: bool) -> bool:
    """Call ``write`` on worker 0, and return on all workers whether it wrote. If it fails, all of them raise.

    Worker 0 does not write if it has been cut off, or if the other side of a divided job has claimed the folder.
    """
    error, is_written, is_ours = None, False, True
    if is_first and (comm is None or comm.job.may_write):
        try:
            if is_ours := comm is None or comm.job.claim(path):
                write()
                is_written = True
        except _NoLongerAllowed:
            pass
        except Exception as caught:
            error = caught
    problem = None if error is None else f"{type(error).__name__}: {error}"
    if comm is not None:
        problem, is_written, is_ours = comm.all_gather_object(
            "the writing of a checkpoint", (problem, is_written, is_ours)
        )[0]
        if not is_ours:
            comm.job.concede()
        if is_written:
            comm.job.status.note_checkpoint(path)
    if problem:
        raise CheckpointError(f"Could not write the checkpoint {path}: {problem}", on_all_workers=True) from error
    return is_written


class _NoLongerAllowed(Exception):
    """Raised if the other workers have gone on without this one while it was writing."""


def new_draft(path: Path) -> Path:
    return path.with_name(_draft_name(path, uuid.uuid4().hex))


def drafts_of(path: Path) -> Iterable[Path]:
    return path.parent.glob(_draft_name(path, "*"))


def _draft_name(path: Path, token: str) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-{token}.part"


def replace_file(checkpoint: dict[str, Any], path: Path, comm: Communicator | None) -> None:
    """Write ``path`` atomically. Lightning's writer moves a file from the temporary folder, which may not be atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in drafts_of(path):
        abandoned.unlink(missing_ok=True)
    draft = new_draft(path)
    try:
        with open(draft, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        if comm is not None and not (comm.job.may_write and comm.job.claim(path)):
            raise _NoLongerAllowed
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(source: Path | BinaryIO, weights_only: bool | None = True, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint onto the CPU. No code in the file is run, unless ``weights_only`` is False."""
    with reading(source if isinstance(source, Path) else "that another worker sent"):
        state: dict[str, Any] = torch.load(
            source, map_location="cpu", weights_only=weights_only is not False, mmap=mmap
        )
    return state


def check_intact(path: Path) -> None:
    """Raise if the file's content does not match its checksums, which ``torch.load`` does not look at."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:  # Loading reports these errors.
        # `torch.serialization.set_crc32_options(False)` leaves zeros in their place.
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()) is not None:
            raise CheckpointError(f"The checkpoint {path} is damaged: its part {name} does not match its checksum.")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Allow NumPy's scalars in ``torch.load``, and turn its errors for a damaged file into one that names the file."""
    # A schedule that is computed with NumPy leaves its scalars in the optimizer.
    kinds = [type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64, np.int32, np.bool_)]
    try:
        with torch.serialization.safe_globals([np.float64().__reduce__()[0], np.dtype, *kinds]):  # type: ignore[list-item]
            yield
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, struct.error, pickle.UnpicklingError) as error:
        is_out_of_reach = isinstance(error, OSError) and error.errno != errno.EINVAL
        if is_out_of_reach or any(word in str(error) for word in ("GLOBAL", "add_safe_globals", "allocate")):
            raise
        raise CheckpointError(
            f"The checkpoint {name} is damaged: it is cut short, or is not a file that torch.save wrote."
        ) from error
