"""Gives the survivors the evaluation batches of workers that were lost, whose results were lost with them."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.training import random_state
from lightning_distrain.training.data.dealing import Tail
from lightning_distrain.training.loader import altered, batch_size_of_loader, shards_of


class LostShares:
    """For one pass over a loader that was sharded among ``members``. All workers ask at the same points."""

    def __init__(self, loader: Any, courier: Courier, members: list[str], limit: int | None = None) -> None:
        """``limit`` is the most batches that a worker takes of its share."""
        self._loader, self._courier, self._limit = loader, courier, limit
        self._shards = copy.copy(shards_of(loader))
        self._ranks = {member: rank for rank, member in enumerate(members[:: courier.layout.batch_sharers])}
        """Of the workers whose own share has not been given to others."""
        self._taken_over: dict[str, list[list[Any]]] = {}

    @property
    def are_due(self) -> bool:
        """Whether a worker has been lost since ``take`` was last called."""
        return self._shards is not None and not self._ranks.keys() <= set(self._courier.job.members or ())

    def take(self) -> Iterator[Any]:
        """Return this worker's part of the batches that the lost workers had, their own and those taken over."""
        members, sharers = self._courier.job.members or [], self._courier.layout.batch_sharers
        lost = [member for member in self._ranks if member not in members]
        batches = [each for member in lost for each in self._share_of(self._ranks.pop(member))]
        batches += [each for member in lost for each in self._taken_over.pop(member, ())]
        readers = members[::sharers]
        for rank, member in enumerate(readers):
            self._taken_over.setdefault(member, []).extend(batches[rank :: len(readers)])
        return self._load(batches[members.index(self._courier.job.worker_id) // sharers :: len(readers)])

    def _share_of(self, rank: int) -> list[list[Any]]:
        assert self._shards is not None
        self._shards.rank, self._shards.is_same_pass = rank, True
        return list(itertools.islice(self._shards.batches(lambda: Tail.EVEN), self._limit))

    def _load(self, batches: list[list[Any]]) -> Iterator[Any]:
        loader, items = self._loader, list(itertools.chain.from_iterable(batches))
        if loader.batch_sampler is None:
            part = altered(loader, sampler=items, persistent_workers=False)
        else:
            is_whole = loader.batch_sampler is loader.sampler or batch_size_of_loader(loader) is None
            part = altered(loader, batch_sampler=items if is_whole else batches, persistent_workers=False)
        with random_state.preserved():
            return iter(part)
