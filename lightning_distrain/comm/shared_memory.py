"""Collectives through memory that the workers of one host share."""

import mmap
import os
import select
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from io import FileIO

import torch
from torch import Tensor

SLICE_SECONDS = 0.2
"""The length of one slice of a wait. Signal handlers, such as that of Ctrl-C, run only between slices."""
_SPIN_SECONDS = 0.002
_ONE_ROUND_BYTES = 1 << 19
_SIGNAL = struct.Struct("<cQ")

Combine = Callable[..., Tensor]


class SharedMemory:
    """Runs collectives in rounds: each worker writes its slot, signals the others, waits for them, and reads.

    Rounds alternate between two banks of slots, so a slot is rewritten only after all have finished reading it.
    Signals go through pipes, which order memory accesses, let a waiter sleep, and close when a worker dies.

    Nothing runs in the background, as the copying would take cores from the computation. A collective is queued, and
    runs when it, or a later one, is waited for.
    """

    def __init__(self, rank: int, size: int, memory: mmap.mmap, inboxes: dict[int, FileIO], outboxes: list[FileIO]):
        self._rank, self._size, self._inboxes, self._outboxes = rank, size, inboxes, outboxes
        self._memory, self._slot_bytes = memory, len(memory) // (2 * size)
        with torch.inference_mode(False):
            self._banks = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, size, self._slot_bytes))
        self._rounds = 0
        self._queue: deque[Callable[[], None]] = deque()
        self._finished = 0
        self._is_running = False
        self._on_slice: Callable[[], None] = lambda: None
        # Spinning is faster than waking from sleep, but only if every worker has a core of its own.
        self._spin = _SPIN_SECONDS if size <= len(os.sched_getaffinity(0)) else 0.0
        _open.add(self)

    def submit(self, collective: Callable[[], None]) -> int:
        self._queue.append(collective)
        return self._finished + len(self._queue)

    def run_until(self, index: int, on_slice: Callable[[], None]) -> None:
        """Run the queued collectives up to ``index``. A long wait calls ``on_slice``, which may end it by raising."""
        if self._is_running or not self._banks:
            raise RuntimeError("an earlier collective did not finish")
        self._is_running, self._on_slice = True, on_slice
        with torch.inference_mode():
            while self._finished < index:
                self._queue.popleft()()
                self._finished += 1
        self._is_running = False

    def hang_up(self) -> None:
        """Close the outgoing pipes, so that the other workers' waits fail. Any thread may call this."""
        for outbox in self._outboxes:
            outbox.close()

    def close(self) -> None:
        for pipe in (*self._inboxes.values(), *self._outboxes):
            pipe.close()
        self._banks = []

    def all_reduce(self, flat: Tensor, combine: Combine) -> None:
        """Reduce ``flat`` in place. Values are combined in rank order, so all workers get the same bits."""
        in_one_round = self._size == 2 or flat.nbytes * self._size <= _ONE_ROUND_BYTES
        for chunk in _chunks(flat, self._slot_bytes):
            slots = list(self._slots_for(chunk).unbind())
            slots[self._rank].copy_(chunk)
            self._meet(b"r", flat.nbytes)
            if in_one_round:
                if self._rank < 2:
                    slots[self._rank] = chunk  # It is slow to read memory that another core is reading.
                _fold(slots, combine, chunk)
                continue
            results = self._bank().view(flat.dtype)
            parts = [slot.tensor_split(self._size)[self._rank] for slot in slots]
            _fold(parts, combine, results[self._rank, : parts[0].numel()])
            self._meet(b"r", flat.nbytes)
            for part, result in zip(chunk.tensor_split(self._size), results, strict=True):
                part.copy_(result[: part.numel()])

    def all_gather(self, rows: Tensor, flat: Tensor) -> None:
        start = 0
        for chunk in _chunks(flat, self._slot_bytes):
            slots = self._slots_for(chunk)
            slots[self._rank].copy_(chunk)
            self._meet(b"g", flat.nbytes)
            rows.narrow(1, start, chunk.numel()).copy_(slots)
            start += chunk.numel()

    def gather_bytes(self, data: bytes, gathered: list[bytes]) -> None:
        """Append each worker's ``data`` to ``gathered``. It avoids tensors, which are slow for a few bytes."""
        first = self._rounds % 2 * self._size
        starts = [(first + rank) * self._slot_bytes for rank in range(self._size)]
        self._memory[starts[self._rank] : starts[self._rank] + len(data)] = data
        self._meet(b"m", len(data))
        gathered += [self._memory[start : start + len(data)] for start in starts]

    def broadcast(self, flat: Tensor, source: int) -> None:
        for chunk in _chunks(flat, self._slot_bytes):
            slot = self._bank()[source, : chunk.nbytes].view(flat.dtype)
            if source == self._rank:
                slot.copy_(chunk)
            self._meet(b"b", flat.nbytes)
            if source != self._rank:
                chunk.copy_(slot)

    def all_to_all(self, incoming: list[Tensor], outgoing: list[Tensor], longest: int) -> None:
        """Exchange bytes with each rank. ``longest`` is the most that any worker sends to another."""
        step = self._slot_bytes // self._size
        for start in range(0, longest, step):
            cells = self._bank()[:, : step * self._size].view(self._size, self._size, step)
            for cell, data in zip(cells[self._rank], outgoing, strict=True):
                part = data[start : start + step]
                cell[: part.numel()].copy_(part)
            self._meet(b"a", longest)
            for cell, data in zip(cells[:, self._rank], incoming, strict=True):
                part = data[start : start + step]
                part.copy_(cell[: part.numel()])

    def _bank(self) -> Tensor:
        return self._banks[self._rounds % 2]

    def _slots_for(self, chunk: Tensor) -> Tensor:
        return self._bank()[:, : chunk.nbytes].view(chunk.dtype)

    def _meet(self, kind: bytes, length: int) -> None:
        signal = _SIGNAL.pack(kind, length)
        try:
            for outbox in self._outboxes:
                outbox.write(signal)
        except (OSError, ValueError):
            raise RuntimeError("its pipe is closed") from None
        awaited, stop_spinning = dict(self._inboxes), time.monotonic() + self._spin
        while True:
            for peer, inbox in list(awaited.items()):
                if (answer := inbox.read(_SIGNAL.size)) == signal:
                    del awaited[peer]
                elif answer is not None:
                    raise RuntimeError(f"worker {peer} {'is in another collective' if answer else 'closed its pipe'}")
            if not awaited:
                break
            if time.monotonic() < stop_spinning:
                os.sched_yield()
            else:
                self._sleep(awaited.values())
        self._rounds += 1

    def _sleep(self, inboxes: Iterable[FileIO]) -> None:
        poller = select.poll()
        for inbox in inboxes:
            poller.register(inbox, select.POLLIN)
        if not poller.poll(1000 * SLICE_SECONDS):
            self._on_slice()


def _chunks(flat: Tensor, nbytes: int) -> tuple[Tensor, ...]:
    return (flat,) if flat.nbytes <= nbytes else flat.split(nbytes // flat.itemsize)


def _fold(parts: list[Tensor], combine: Combine, out: Tensor) -> None:
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


_open: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()


def _close_inherited() -> None:
    """Close the pipes in a forked child, such as a loader worker, which would keep a dead worker's pipes open."""
    for memory in _open:
        memory.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
