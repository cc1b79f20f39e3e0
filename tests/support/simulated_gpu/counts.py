"""Counts what a process asks of its GPU: launches, host waits and collectives."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

_INTERNAL = (f"{Path(__file__).parent}/", f"{Path(torch.__file__).parent}/")
_open = []
_host_may_wait = True


class Call(NamedTuple):
    name: str
    place: str
    """The innermost caller outside torch, as ``folder/file.py:function``."""
    bytes: int = 0
    """The size of a collective's inputs."""


@dataclass
class Counts:
    """Lists of ``Call``, in order and from all threads."""

    launches: list = field(default_factory=list)
    """Operators that ran on the GPU, and non-blocking copies. Views and allocations launch nothing."""
    host_waits: list = field(default_factory=list)
    """Reading a value, blocking copies, ``synchronize``, and polling an event or a collective in a loop."""
    collectives: list = field(default_factory=list)
    """NCCL's collectives, sends and receives."""
    awaited: list = field(default_factory=list)
    """The collectives that the default stream was made to wait for, each with the place of that wait."""

    @property
    def bytes(self):
        return sum(each.bytes for each in self.collectives)


@contextmanager
def counting():
    """Yield the ``Counts`` of the block. Blocks may nest or overlap."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open[:] = [each for each in _open if each is not counts]


def is_counting():
    return bool(_open)


def note(kind, name, size=0):
    """Add a call to the list ``kind`` of all open counts."""
    if _open:
        call = Call(name, _place(), size)
        for counts in _open:
            getattr(counts, kind).append(call)


def note_blocking_call(name):
    """Count a host wait of the kind that ``torch.cuda.set_sync_debug_mode`` detects."""
    if not _host_may_wait:
        raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
    note("host_waits", name)


def set_sync_debug_mode(mode):
    global _host_may_wait
    _host_may_wait = mode not in ("error", 2)


def _place():
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_code.co_name}"
