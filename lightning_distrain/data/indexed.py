"""Reads the batches of an indexed ``DataLoader``, and learns each batch's size from its indices."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_distrain.data.batch import END, Batch, Pass
from lightning_distrain.data.loader import altered, batch_size_of_loader, is_stateful, length_of, shards_of, swapped
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import PrivateGenerators, WorkerRandom


class SeedingIndex:
    """An index that seeds the global generators when a loader process takes it from its queue.

    A ``DataLoader`` has no hook before each batch, and a wrapper around the data set would hide the user's own from
    ``get_worker_info``. The queue is between this process and its own children.
    """

    def __init__(self, index: Any, seed: int) -> None:
        self._index, self._seed = index, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self._index, self._seed)


def _seed_and_return(index: Any, seed: int) -> Any:
    random_state.seed_all(seed)
    return index


class _Indices:
    """Takes the place of a loader's sampler, and notes the size of each batch that it asks for."""

    def __init__(self, loader: DataLoader[Any], random: WorkerRandom) -> None:
        self.current = Pass(0)
        self.sizes: deque[int | None] = deque()
        self._loader, self._random = loader, random
        self._source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._makes_batches = loader.batch_sampler is not None
        self._shards = shards_of(loader)
        self._has_batch_size = batch_size_of_loader(loader) is not None and self._source is not self._shards

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        current, shards, self.sizes = self.current, self._shards, deque()
        items: Iterator[Any]
        if shards is not None and current.is_training:
            items = shards.batches(current.tail)
            items = items if self._has_batch_size else itertools.chain.from_iterable(items)
        elif shards is None and self._random.is_on:
            items = self._drawn_alike(current.seed)
        else:
            items = iter(self._source)
        return self._noted(items, current, self.sizes)

    def _drawn_alike(self, seed: int) -> Iterator[Any]:
        """Yield the sampler's items, drawn with the same random numbers on all workers, as it may shard by them."""
        generators, items = PrivateGenerators(), None
        while True:
            with generators.continued(seed):
                items = iter(self._source) if items is None else items
                item = next(items, END)
            if item is END:
                return
            yield item

    def _noted(self, items: Iterator[Any], current: Pass, sizes: deque[int | None]) -> Iterator[Any]:
        seeds = current.is_training and self._loader.num_workers and self._random.is_on
        for step, item in enumerate(items, current.first_step):
            is_list = isinstance(item, list | range) or (isinstance(item, Tensor | np.ndarray) and item.ndim == 1)
            sizes.append(length_of(item) if self._makes_batches or is_list else None)
            yield SeedingIndex(item, self._random.own_seed(current.seed, step)) if seeds else item


class IndexedSource:
    """Reads an indexed loader. A batch's random numbers depend only on the epoch, the step and the worker."""

    def __init__(self, loader: DataLoader[Any], random: WorkerRandom) -> None:
        # Persistent processes would keep our sampler if the user went through the loader.
        self._loader = altered(loader) if loader.persistent_workers and not is_stateful(loader) else loader
        self._random = random
        # A stateful loader saves the state of its own sampler's iterator.
        self._indices = None if is_stateful(loader) and shards_of(loader) is None else _Indices(loader, random)

    def open(self, current: Pass) -> Iterator[Batch]:
        loader, swap = self._loader, {}
        if self._indices is not None:
            self._indices.current = current
            swap = {"sampler" if loader.batch_sampler is None else "batch_sampler": self._indices}
        with swapped(loader, **swap), self._random.block(current.seed, "start"):
            batches = iter(loader)
        return self._read(batches, current, swap)

    def _read(self, batches: Iterator[Any], current: Pass, swap: dict[str, Any]) -> Iterator[Batch]:
        for step in itertools.count(current.first_step):
            # A subclass's `__iter__` may be a generator, which makes torch's iterator only now.
            with swapped(self._loader, **swap), self._random.block(current.seed, step):
                data = next(batches, END)
            if data is END:
                return
            yield Batch(data, self._size(step))

    def _size(self, step: int) -> int | None:
        if self._indices is not None and self._indices.sizes:
            return self._indices.sizes.popleft()
        size, total = batch_size_of_loader(self._loader), length_of(self._loader.sampler)
        return size if size is None or total is None else max(1, min(size, total - step * size))
