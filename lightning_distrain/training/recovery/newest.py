"""Finds the whole checkpoint that is furthest on, among those of all hosts."""

import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.training import files

_LABEL = "the search for a checkpoint"


class _Found(NamedTuple):
    progress: tuple[int, int]
    """Its step, and its epoch."""
    modified: int
    checksum: int
    path: Path


def newest_checkpoint(
    courier: Courier, folder: Path, key: str, also: Iterable[Path] = (), weights_only: bool | None = True
) -> Path | None:
    """Return this host's copy of the checkpoint with ``key`` that has the most steps. Every worker must ask.

    A host that lacks that checkpoint gets it from one that has it, and keeps it in its own ``folder``.
    """
    if folder.exists() and not folder.is_dir():
        raise ConfigurationError(f"recovery.resume_folder={folder} is not a folder.", on_all_workers=True)
    saved = (path for path in folder.rglob("*") if path.suffix.lower() == ".ckpt")
    own = _furthest([path for path in (*saved, *also) if path.is_file()], key, weights_only, courier)
    offers = courier.share(_LABEL, own and (own.progress, own.checksum))
    if not any(offers):
        return None
    source = max(range(len(offers)), key=lambda rank: offers[rank][0] if offers[rank] else (-1, -1))
    sources = {rank: source for rank, offer in enumerate(offers) if offer != offers[source]}
    content = own.path.read_bytes() if own is not None and sources and courier.rank == source else b""
    if sources and (received := courier.deliver("the handover of a checkpoint", content, sources)) is not None:
        return _keep(received, folder / f"received-step={offers[source][0][0]}.ckpt")
    return None if own is None else own.path


def _furthest(paths: list[Path], key: str, weights_only: bool | None, courier: Courier) -> _Found | None:
    def skip(path: Path, problem: str) -> None:
        if courier.job.placement.local_rank == 0:
            log.warning(f"Not resuming from {path}: {problem}.")

    found = []
    for path in paths:
        try:
            checkpoint = files.load(path, weights_only, mmap=True)
            if key in checkpoint:
                found.append(_Found(_progress(checkpoint, key), path.stat().st_mtime_ns, _checksum(path), path))
            else:
                skip(path, "it does not hold this kind of job's training state")
        except (CheckpointError, OSError, zipfile.BadZipFile):
            skip(path, "it is torn or unreadable")
        except pickle.UnpicklingError:
            # If it is whole, it holds the user's own classes, and going back to an older one would lose progress.
            if _is_whole(path):
                raise
            skip(path, "it is damaged")
    for each in sorted(found, reverse=True):
        if _is_whole(each.path):
            return each
        skip(each.path, "it is damaged")
    return None


def _progress(checkpoint: dict[str, Any], key: str) -> tuple[int, int]:
    """A file's time only breaks ties, because copying a folder changes it."""
    own = checkpoint[key] if isinstance(checkpoint[key], dict) else {}
    return checkpoint.get("global_step", own.get("steps", 0)), checkpoint.get("epoch", 0)


def _checksum(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return zlib.crc32(repr([(each.CRC, each.file_size) for each in archive.infolist()]).encode())


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not torch.serialization.get_crc32_options() or archive.testzip() is None
    except (OSError, zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def _keep(content: bytes, path: Path) -> Path:
    """Several workers of one host may write the same file at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = files.new_draft(path)
    try:
        draft.write_bytes(content)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
