"""Finds the intact checkpoint with the most steps, among those of all hosts."""

import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_distrain.checkpoint import files
from lightning_distrain.checkpoint.folder import Folder
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CheckpointError
from lightning_distrain.log import log

WRITTEN_ALONE = "distrain_written_alone"
_RECEIVED = "received-step="
_LABEL = "the search for a checkpoint"


class _Found(NamedTuple):
    progress: tuple[int, int, bool]
    """Its step, its epoch, and whether all workers have contributed to it."""
    checksum: int
    path: Path


def newest_checkpoint(
    comm: Communicator, url: str, key: str, also: Iterable[Path] = (), weights_only: bool | None = True
) -> Path | None:
    """Return this host's copy of the checkpoint that contains ``key`` and has the most steps, or None.

    Every worker must call it. A host that lacks that checkpoint gets it from one that has it, and keeps a copy.
    """
    folder, scratch = Folder(url), tempfile.TemporaryDirectory(prefix="distrain-")
    comm.job.end_callbacks.append(scratch.cleanup)
    places = [(folder, name) for name in folder.checkpoints()]
    places += [(Folder(str(path.parent)), path.name) for path in also if path.is_file()]
    own = _furthest(places, key, weights_only, comm, Path(scratch.name))
    offers = comm.all_gather_object(_LABEL, own and (own.progress, own.checksum))
    if not any(offers):
        return None
    source = max(range(len(offers)), key=lambda rank: offers[rank][0] if offers[rank] else (-1,))
    sources = {rank: source for rank, offer in enumerate(offers) if offer != offers[source]}
    content = own.path.read_bytes() if own is not None and sources and comm.rank == source else b""
    if sources and (received := comm.send_recv("the handover of a checkpoint", content, sources)) is not None:
        path = _keep(received, (folder.local or Path(scratch.name)) / f"{_RECEIVED}{offers[source][0][0]}.ckpt")
        with suppress(FileNotFoundError):  # Another worker of this host was first.
            Folder(str(path.parent)).keep_latest(_RECEIVED)
        return path
    return None if own is None else own.path


def progress_of(checkpoint: dict[str, Any], key: str) -> tuple[int, int]:
    """Return the checkpoint's step and epoch."""
    own = checkpoint[key] if isinstance(checkpoint[key], dict) else {}
    return checkpoint.get("global_step", own.get("steps", 0)), checkpoint.get("epoch", 0)


def _furthest(
    places: list[tuple[Folder, str]], key: str, weights_only: bool | None, comm: Communicator, scratch: Path
) -> _Found | None:
    def skip(folder: Folder, name: str, problem: str) -> None:
        if comm.job.placement.local_rank == 0:
            log.warning(f"Not resuming from {folder.url_of(name)}: {problem}.")

    found = []
    for folder, name in places:
        try:
            if key in (checkpoint := folder.peek(name, weights_only)):
                # A file's time only breaks ties, because copying a folder changes it.
                modified = 0 if folder.local is None else (folder.local / name).stat().st_mtime_ns
                progress = (*progress_of(checkpoint, key), WRITTEN_ALONE not in checkpoint)
                found.append((progress, modified, name, folder))
            else:
                skip(folder, name, "it does not hold this kind of job's training state")
        except CheckpointError:
            skip(folder, name, "it is torn or unreadable")
        except OSError:
            if folder.local is None:
                raise  # The storage may only be out of reach, and an older checkpoint would lose progress.
            skip(folder, name, "it is torn or unreadable")
        except pickle.UnpicklingError:
            # If it is intact, it holds the user's own classes, and going back to an older one would lose progress.
            if _is_whole(folder.fetch(name, scratch)):
                raise
            skip(folder, name, "it is damaged")
    for progress, _, name, folder in sorted(found, key=lambda each: each[:3], reverse=True):
        if _is_whole(path := folder.fetch(name, scratch)):
            return _Found(progress, _checksum(path), path)
        skip(folder, name, "it is damaged")
    return None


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
    """Check and store a received checkpoint. The write is atomic, as several workers of a host may do it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = files.new_draft(path)
    try:
        draft.write_bytes(content)
        files.load(draft, mmap=True)  # Always with weights_only, as it came from the network.
        return draft.replace(path)
    except pickle.UnpicklingError:
        raise CheckpointError(
            "Another host has a later checkpoint, which holds objects that are not unpickled from the network. "
            f"Copy it into {path.parent}, or allow their classes with torch.serialization.add_safe_globals."
        ) from None
    finally:
        draft.unlink(missing_ok=True)
