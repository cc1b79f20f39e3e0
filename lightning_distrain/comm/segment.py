"""Set up the memory and pipes that the workers of one host share. This works only on Linux.

Neither has a name, so nothing can be left behind. A worker opens the others' files through ``/proc``, which the kernel
allows only to the same user.
"""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from io import FileIO
from typing import Any

from lightning_distrain.comm.shared_memory import SharedMemory

FOLDER = "/dev/shm"
MAX_WORKERS = 32
"""The most workers that can share memory, as each pair of them needs its own pipes."""
_WANTED_BYTES = 8 << 20
_SMALLEST_SLOT_BYTES = 1 << 17
_LARGEST_SHARE = 1 / 16
"""The largest share of the folder's free space to take. DataLoader workers need that space too."""


def connect(rank: int, size: int, share: Callable[[Any], list[Any]]) -> SharedMemory | str:
    """Return the shared memory, or on all workers the reason why there is none. ``share`` all-gathers a value."""
    if size > MAX_WORKERS:
        return f"it is for up to {MAX_WORKERS} workers"
    if not hasattr(os, "O_TMPFILE"):
        return "it needs Linux"
    peers = [peer for peer in range(size) if peer != rank]
    with ExitStack() as during_set_up, ExitStack() as kept:
        offer: Any
        try:
            pipes = {peer: os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for peer in peers}
            inboxes = {peer: kept.enter_context(FileIO(ends[0], "r")) for peer, ends in pipes.items()}
            offer = {peer: _address(during_set_up.enter_context(FileIO(ends[1], "w"))) for peer, ends in pipes.items()}
            if rank == 0:
                offer["token"] = secrets.token_bytes(16)
                offer["memory"] = _address(_reserve(size, offer["token"], during_set_up))
        except OSError as error:
            offer = str(error)
        offers = share(offer)
        if problem := next((each for each in offers if isinstance(each, str)), None):
            return problem

        try:
            file = during_set_up.enter_context(_open(offers[0]["memory"], os.O_RDWR))
            if os.pread(file.fileno(), 16, 0) != offers[0]["token"]:
                raise OSError("the workers are not on one machine")
            memory = mmap.mmap(file.fileno(), 0)
            outboxes = [kept.enter_context(_open(offers[peer][rank], os.O_WRONLY)) for peer in peers]
        except OSError as error:
            problem = f"worker {rank} cannot open the others' files ({error})"
        if problem := next(filter(None, share(problem)), None):
            return problem
        kept.pop_all()
        return SharedMemory(rank, size, memory, inboxes, outboxes)


def _reserve(size: int, token: bytes, cleanup: ExitStack) -> FileIO:
    """Create the shared file and allocate all of it now, as a page that is missing later would raise SIGBUS."""
    space = os.statvfs(FOLDER)
    free, unit = space.f_bavail * space.f_frsize, 2 * size * _SMALLEST_SLOT_BYTES
    if not (length := int(min(_WANTED_BYTES, free * _LARGEST_SHARE)) // unit * unit):
        raise OSError(f"{FOLDER} has only {free / 1e6:.1f} MB free")
    file = cleanup.enter_context(FileIO(os.open(FOLDER, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600), "r+"))
    os.posix_fallocate(file.fileno(), 0, length)
    file.write(token)
    return file


def _address(file: FileIO) -> tuple[str, int, int]:
    status = os.fstat(file.fileno())
    return f"/proc/{os.getpid()}/fd/{file.fileno()}", status.st_dev, status.st_ino


def _open(address: tuple[str, int, int], mode: int) -> FileIO:
    """Open another worker's file, checking its inode first: in another container the path can mean another file."""
    path, device, inode = address
    status = os.stat(path)
    if (status.st_dev, status.st_ino) != (device, inode):
        raise OSError("the workers do not see each other's processes")
    return FileIO(os.open(path, mode | os.O_NONBLOCK), "r+" if mode == os.O_RDWR else "w")
