"""Gives the survivors the evaluation batches of workers that were lost, whose results were lost with them."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from lightning_distrain.data import starts
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.loader import altered
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.shares import own_reader_id, reader_ids
from lightning_distrain.rng import random_state

_Task = int | list[Any]
"""A whole share, or one batch's indices."""


class LostShares:
    """Reassigns the lost shares of one pass. All workers call it at the same points, after their own shares."""

    def __init__(self, reader: Reader, others: OtherShares, limit: int | None = None, may_read: bool = True) -> None:
        """Take at most ``limit`` batches of each share. Without ``may_read``, this worker offers to read none."""
        self._may_read = may_read
        self.indices: list[list[Any]] = []
        """The sample indices of the batches that ``take`` last returned, if they are known."""
        self._reader, self._others, self._comm, self._limit = reader, others, reader.comm, limit
        self._open = set(range(reader.shares.count))
        """The shares that have not been given to others."""
        self._taken_over: dict[str, list[_Task]] = {}
        self._able: dict[int, list[str]] = {}

    @property
    def are_due(self) -> bool:
        """Whether a worker has been lost since ``take`` was last called."""
        return bool(self._lost_shares()) or not self._taken_over.keys() <= set(reader_ids(self._comm))

    def unreadable(self) -> list[int]:
        """Return the lost shares that no worker can read. Every worker must call it before ``take``."""
        comm, members = self._comm, None
        while members != comm.job.members:
            members, readers = comm.job.members, reader_ids(comm)
            tasks = (each for worker, tasks in self._taken_over.items() if worker not in readers for each in tasks)
            wanted = self._lost_shares() + [each for each in tasks if isinstance(each, int)]
            is_split = not self._reader.is_split_by_user or starts.is_split(self._reader)
            own = [each for each in wanted if is_split and self._may_read and self._others.can_read(each)]
            answers = comm.all_gather_object("the takeover of lost workers' data", (is_split, own))
            splits, reports = zip(*answers[:: comm.layout.batch_sharers], strict=True)
            pairs = list(zip(reader_ids(comm), reports, strict=True))
            self._able = {share: [reader for reader, report in pairs if share in report] for share in wanted}
            if not any(splits):  # Each survivor has evaluated the same samples.
                self._able, self._open = {}, set()
        return [share for share, able in self._able.items() if not able]

    def take(self) -> Iterator[Any]:
        """Return this worker's part of the batches that the lost workers had, their own and those taken over."""
        readers, lost = reader_ids(self._comm), self._lost_shares()
        self._open -= set(lost)
        tasks = [each for share in lost for each in self._tasks_of(share)]
        tasks += [
            each for worker in sorted(self._taken_over.keys() - set(readers)) for each in self._taken_over.pop(worker)
        ]
        own: list[_Task] = []
        for number, task in enumerate(tasks):
            able = self._able[task] if isinstance(task, int) else readers
            self._taken_over.setdefault(worker := able[number % len(able)], []).append(task)
            own += [task] if worker == own_reader_id(self._comm) else []
        self.indices = [each for each in own if isinstance(each, list)]
        shares = (self._read(each) for each in own if isinstance(each, int))
        return self._load(self.indices) if self.indices else itertools.chain.from_iterable(shares)

    def _lost_shares(self) -> list[int]:
        owners = self._reader.shares.owners(self._comm)
        return [share for share in sorted(self._open) if owners[share] is None]

    def _tasks_of(self, share: int) -> list[_Task]:
        if self._reader.shards is None:
            return [share]
        shards, size = copy.copy(self._reader.shards), min(self._reader.shards.sizes)
        shards.rank, shards.is_same_pass = share, True
        batches = itertools.islice(shards.batches(lambda: Tail.EVEN), self._limit)
        return [batch[first : first + size] for batch in batches for first in range(0, len(batch), size)]

    def _read(self, share: int) -> Iterator[Any]:
        with random_state.preserved():
            batches = self._others.open(share)
        return (batch.data for batch in itertools.islice(batches, self._limit))

    def _load(self, batches: list[list[Any]]) -> Iterator[Any]:
        loader, items = self._reader.loader, list(itertools.chain.from_iterable(batches))
        if loader.batch_sampler is None:
            part = altered(loader, sampler=items, persistent_workers=False)
        else:
            is_whole = self._reader.shards is not None and self._reader.shards.yields_batches
            self.indices = items if is_whole else batches
            part = altered(loader, batch_sampler=self.indices, persistent_workers=False)
        with random_state.preserved():
            return iter(part)
