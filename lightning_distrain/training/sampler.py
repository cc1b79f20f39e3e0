"""Deals one process's order of samples out to the workers, each sample once."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from lightning_distrain.training import random_state

_ITEMS_PER_DRAW = 16384


class ShardSampler(Sampler[Any]):
    """Worker r of n takes items r, r + n, ... of ``source``: indices, or whole batches of a custom batch sampler.

    So the workers' batches of one step are together the batch that one process would have had. Nothing is padded.
    ``source`` draws from generators that are seeded alike on all workers, from ``seed`` and the epoch.
    """

    def __init__(
        self, source: Iterable[Any], rank: int, world_size: int, seed: int, items_per_batch: int, drop_last: bool
    ) -> None:
        self.source = source
        self.rank, self.world_size, self.seed = rank, world_size, seed
        self.items_per_batch, self.drop_last = items_per_batch, drop_last
        self.epoch = 0
        self.offset = 0
        """So many items were used before a resume, or before the workers changed: the first, but for ``owed``."""
        self.owed: list[int] = []
        """The places of items that lost workers did not get to share. They come first."""
        self.is_whole = False
        """It has one process's length, however many workers there are."""
        self.stand_in = False
        """Yield the epoch's first batch: something to run on for a worker whose shard is empty."""
        self.tickets: Iterable[int] | None = None
        """Yield the batches of these numbers, which ascend, instead of a fixed share."""

    @property
    def sampler(self) -> "ShardSampler":
        """Where Lightning looks for ``set_epoch`` on a batch sampler."""
        return self

    @property
    def items_per_step(self) -> int:
        return self.world_size * self.items_per_batch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for part in self._parts():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def remaining(self, offset: int = 0) -> int:
        """The items from ``offset`` on, of all workers together."""
        items = max(0, len(self.source) - offset)  # type: ignore[arg-type]
        return items - items % self.items_per_step if self.drop_last else items

    def steps(self, offset: int = 0) -> int:
        return math.ceil(self.remaining(offset) / self.items_per_step)

    def __len__(self) -> int:
        return len(range(self.rank, self.remaining(), self.world_size))

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a loader may read it only after these attributes have been set for something else.
        order = self._order(self.epoch)
        if self.stand_in:
            return itertools.islice(order, self.items_per_batch)
        if self.tickets is not None:
            return self._pick(order, self.tickets)
        owed, start = set(self.owed), self.offset + len(self.owed)
        return self._deal(item for place, item in enumerate(order) if place >= start or place in owed)

    def rest(self, offset: int, owed: list[int], steps: int, unshared: Mapping[int, int]) -> tuple[int, list[int]]:
        """``offset`` and ``owed`` after so many steps. ``unshared``: from which step on a rank's items are owed."""
        used = steps * self.items_per_step
        returned = [
            owed[index] if index < len(owed) else offset + index
            for rank, step in unshared.items()
            for index in range(step * self.items_per_step + rank, used, self.world_size)
        ]
        return offset + used - len(returned), sorted(returned + owed[used:])

    def _pick(self, order: Iterator[Any], tickets: Iterable[int]) -> Iterator[Any]:
        size, passed = self.items_per_batch, 0
        for ticket in tickets:
            skipped, passed = (ticket - passed) * size, ticket + 1
            batch = list(itertools.islice(order, skipped, skipped + size))
            if len(batch) == size or not self.drop_last:
                yield from batch
            if len(batch) < size:
                return

    def _deal(self, order: Iterator[Any]) -> Iterator[Any]:
        while step := list(itertools.islice(order, self.items_per_step)):
            if len(step) == self.items_per_step or not self.drop_last:
                yield from step[self.rank :: self.world_size]

    def _order(self, epoch: int) -> Iterator[Any]:
        """In runs, so that an endless sampler works too."""
        generators = [
            part.generator for part in self._parts() if isinstance(getattr(part, "generator", None), torch.Generator)
        ]
        items = None
        for run in itertools.count():
            entropy = [self.seed % 2**64, epoch % 2**64, run]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            states = [generator.get_state() for generator in generators]
            with random_state.preserved():
                random_state.seed_all(seed)
                for generator in generators:
                    generator.manual_seed(seed)
                items = iter(self.source) if items is None else items
                drawn = list(itertools.islice(items, _ITEMS_PER_DRAW))
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            yield from drawn
            if len(drawn) < _ITEMS_PER_DRAW:
                return

    def _parts(self) -> list[Any]:
        inner = getattr(self.source, "sampler", None)
        return [self.source] if inner is None else [self.source, inner]
