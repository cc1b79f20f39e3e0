"""Finds the newest checkpoint that is whole."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.log import log


def newest_checkpoint(courier: Courier, folder: Path, key: str, also: Iterable[Path] = ()) -> Path | None:
    """The newest whole checkpoint with ``key`` that any worker sees. Every worker must ask, and must see that one."""
    if folder.exists() and not folder.is_dir():
        raise ConfigurationError(f"recovery.resume_folder={folder} is not a folder.", on_all_workers=True)
    saved = (path for path in folder.rglob("*") if path.suffix.lower() == ".ckpt")
    found = [path for path in (*saved, *also) if path.is_file()]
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
