"""Writes a checkpoint whole or not at all, and finds the newest one that is whole."""

import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.log import log


def write_on_first(path: object, write: Callable[[], None], courier: Courier | None, is_first: bool) -> None:
    """Every worker learns how it went."""
    error = None
    if is_first and (courier is None or courier.job.may_write):
        try:
            write()
        except Exception as caught:
            error = caught
    problem = None if error is None else f"{type(error).__name__}: {error}"
    if courier is not None:
        problem = courier.share("the writing of a checkpoint", problem)[0]
    if problem is not None:
        raise CheckpointError(f"Could not write the checkpoint {path}: {problem}", on_all_workers=True) from error


def new_draft(path: Path) -> Path:
    return path.with_name(_draft_name(path, uuid.uuid4().hex))


def drafts_of(path: Path) -> Iterable[Path]:
    return path.parent.glob(_draft_name(path, "*"))


def _draft_name(path: Path, token: str) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-{token}.part"


def replace_file(checkpoint: dict[str, Any], path: Path, courier: Courier | None) -> None:
    """Lightning's own writer goes through the temporary folder, and a move between file systems is not atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in drafts_of(path):
        abandoned.unlink(missing_ok=True)
    draft = new_draft(path)
    try:
        with open(draft, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        if courier is None or courier.job.may_write:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def newest_checkpoint(courier: Courier, folder: Path, key: str, also: Iterable[Path] = ()) -> Path | None:
    """The newest whole checkpoint with ``key`` that any worker sees. Every worker must ask, and must see that one."""
    if folder.exists() and not folder.is_dir():
        raise ConfigurationError(f"recovery.resume_folder={folder} is not a folder.", on_all_workers=True)
    found = [path for path in (*folder.rglob("*"), *also) if path.suffix.lower() == ".ckpt" and path.is_file()]
    newest = None
    for path in sorted(found, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        if (problem := _flaw(path, key)) is None:
            newest = path.stat().st_mtime_ns, str(path)
            break
        if courier.rank == 0:
            log.warning(f"Not resuming from {path}: {problem}.")
    offers = courier.share("the search for a checkpoint", newest)
    if not any(offers):
        return None
    path = Path(max(filter(None, offers))[1])
    sizes = courier.share("the search for a checkpoint", path.stat().st_size if path.is_file() else None)
    if len(set(sizes)) > 1:
        raise CheckpointError(
            f"The newest checkpoint, {path}, is not the same on all hosts (its sizes by worker: {sizes}). "
            "Put recovery.resume_folder on a file system that all hosts share, or copy that file to each.",
            on_all_workers=True,
        )
    return path


def load_plain(source: Path | BinaryIO) -> dict[str, Any]:
    """Runs no code. A schedule that is computed with NumPy leaves its scalars in the optimizer."""
    kinds = [type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64, np.int32, np.bool_)]
    with torch.serialization.safe_globals([np.float64().__reduce__()[0], np.dtype, *kinds]):  # type: ignore[list-item]
        state: dict[str, Any] = torch.load(source, map_location="cpu", weights_only=True)
    return state


def _flaw(path: Path, key: str) -> str | None:
    """Nothing is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = next((name for name in archive.namelist() if name.endswith("data.pkl")), None)
            if index is None or (torch.serialization.get_crc32_options() and archive.testzip() is not None):
                return "it is damaged"
            return None if key.encode() in archive.read(index) else "it does not hold this kind of job's training state"
    except (OSError, zipfile.BadZipFile, EOFError, ValueError, NotImplementedError) as error:
        return f"it is torn or unreadable ({error})"
