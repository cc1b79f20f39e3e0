"""Reads several loaders side by side, so that each ends or starts again at the same step on all workers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from lightning_distrain.data.batch import Batch, Pass
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.loader import has_exact_length
from lightning_distrain.data.reader import Reader
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.rng.worker_random import derive

Combine = Callable[[list[Iterable[Any]]], Iterator[Any]]
"""A function that makes one batch per step out of the loaders' batches, as Lightning's ``CombinedLoader`` does."""
Vote = Callable[[str, int, bool], bool]
"""A function of a subject, a step and whether this worker has a batch for it, which returns whether any worker has."""
_MOST_CYCLES = 1 << 20


def combined_batches(readers: list[Reader], combine: Combine, current: Pass, vote: Vote, vary: bool) -> Iterator[Batch]:
    """Yield each step's combined batch, whose size is the sum of its parts'.

    With ``vary``, each loader and each of its cycles is shuffled in its own way.
    """
    sizes: list[int | None] = []
    batches = combine([_Level(reader, index, current, vote, vary, sizes) for index, reader in enumerate(readers)])

    def with_sizes() -> Iterator[Batch]:
        for data in batches:
            size = None if None in sizes else sum(filter(None, sizes))
            sizes.clear()
            yield Batch(data, size)

    return with_sizes()


class _Level:
    """Wraps one loader, and repeats this worker's last batch for as long as any other worker has one."""

    def __init__(
        self, reader: Reader, index: int, current: Pass, vote: Vote, vary: bool, sizes: list[int | None]
    ) -> None:
        self._reader, self._index, self._pass, self._vote, self._vary = reader, index, current, vote, vary
        self._sizes = sizes
        self._cycles = itertools.count()

    def __iter__(self) -> Iterator[Any]:
        cycle, current = next(self._cycles), self._pass
        if self._reader.shards is not None:
            self._reader.shards.variant = (self._index, cycle) if self._vary and (self._index or cycle) else ()
        seed, number = derive(current.seed, self._index, cycle), current.number * _MOST_CYCLES + cycle
        batches = self._reader.open(replace(current, seed=seed, number=number, tail=lambda: Tail.FILLED))
        return self._read(batches, f"loader {self._index}, cycle {cycle}")

    def _read(self, batches: Iterator[Batch], subject: str) -> Iterator[Any]:
        reader, last = self._reader, None
        for step in itertools.count():
            batch = next(batches, None)
            if reader.shards is not None:
                goes_on = batch is not None
            elif reader.longest is not None and has_exact_length(reader.loader):
                goes_on = step < reader.longest
            else:
                goes_on = self._vote(subject, step, batch is not None)
            if not goes_on:
                return
            if (last := batch or last or reader.first_batch()) is None:
                raise ConfigurationError(f"Training loader {self._index} gives this worker no batch, but others some.")
            self._sizes.append(0 if batch is None else batch.size)
            yield last.data
