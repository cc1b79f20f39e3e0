"""Reads a stream sample by sample or batch by batch, with what is needed to compare it between workers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, get_worker_info

from lightning_distrain.comm.fingerprint import checksum, leaves, size_of
from lightning_distrain.data.batch import END
from lightning_distrain.data.loader import altered, batch_size_of_loader, seeded_for_rank, swapped
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import PrivateGenerators, derive


class Unit(NamedTuple):
    """One sample or one batch. It is a named tuple so that a loader still pins its memory."""

    data: Any
    size: int | None
    checksums: list[list[int]]
    """The checksum of each leaf of each sample, before collation. Empty if they were not asked for."""
    nbytes: int = 0
    has_drawn: bool = False
    """Whether the stream drew from the global generators to make this unit. Only the first unit records it."""


class Reading(NamedTuple):
    """How to read one pass."""

    seed: int
    """The seed for the stream's own code."""
    collate_seed: int | None
    """The seed for ``collate_fn``. If None, everything draws from the global generators, as in one process."""
    by_sample: bool = False
    with_checksums: bool = False
    is_seed_shared: bool = True
    first_step: int = 0


class Units:
    def __init__(self, loader: Any, reading: Reading, dataset: Any = None) -> None:
        """Start a pass over the loader, with ``dataset`` in place of its own if that is given."""
        self.count = 0
        self._reading, self._generators = reading, PrivateGenerators()
        self._swap: dict[str, Any] = {} if dataset is None else {"dataset": dataset}
        self._describe = _Describe(None, reading, is_batched=False)
        if reading.by_sample:
            loader = altered(loader, batch_sampler=None, batch_size=None, pin_memory=False, persistent_workers=False)
        if yields_what_it_collates(loader):
            collate = None if reading.by_sample else loader.collate_fn
            self._describe = _Describe(collate, reading, is_batched=loader.batch_sampler is not None)
            self._swap["collate_fn"] = self._describe
            if reading.collate_seed is not None and loader.generator is None:
                # torchdata draws more seeds after a resume, which must not move the stream's own numbers.
                self._swap["generator"] = torch.Generator().manual_seed(reading.seed)
            if loader.num_workers and reading.collate_seed is not None:
                own = seeded_for_rank(loader.worker_init_fn, 0) if reading.is_seed_shared else loader.worker_init_fn
                self._swap["worker_init_fn"] = _Start(own, self._describe)
        if getattr(loader, "_initial_iter_for_state_dict", False):
            loader.load_state_dict(loader.state_dict())  # Or torchdata would go on with an iterator that is not ours.
        self._loader = loader
        with self._drawing(), swapped(loader, **self._swap) if self._swap else nullcontext():
            self._items = iter(loader)
            if reading.collate_seed is not None:
                self._describe.note_start()

    def __iter__(self) -> Iterator[Unit]:
        return self

    def __next__(self) -> Unit:
        with self._drawing():
            if (item := next(self._items, END)) is not END and not isinstance(item, Unit):
                item = self._describe.unit(item, [item], batch_size_of_loader(self._loader))
        if not isinstance(item, Unit):
            raise StopIteration
        self.count += 1
        return item

    @property
    def by_sample(self) -> bool:
        return self._reading.by_sample

    def collating(self, step: int) -> AbstractContextManager[None]:
        """Return a context that seeds the generators for the caller's own call of ``collate_fn`` on single samples."""
        return self._describe.collating(step)

    def random_state(self) -> dict[str, Any]:
        with self._drawing():
            return random_state.capture()

    def load_random_state(self, state: dict[str, Any]) -> None:
        with self._drawing():
            random_state.restore(state)

    def _drawing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._reading.collate_seed is None else self._generators.continued(self._reading.seed)


def yields_what_it_collates(loader: object) -> bool:
    """Return whether it is a ``DataLoader`` of torch or torchdata whose ``__iter__`` no subclass has replaced."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def copy_of(loader: Any) -> Any:
    """Return a loader over a copy of the stream, or None if the stream holds something like a generator or a socket."""
    try:
        if isinstance(loader, DataLoader):
            return altered(loader, dataset=_copy_of(loader.dataset), persistent_workers=False)
        return _copy_of(loader)
    except Exception:
        return None


def probe(twin: Any, reading: Reading) -> tuple[list[Unit], Iterator[Unit]]:
    """Start reading a loader from ``copy_of``. Return its first unit, if there is one, and an iterator of the rest."""
    if twin is None:
        return [], iter(())
    try:
        units = Units(twin, reading._replace(collate_seed=reading.collate_seed or 0, with_checksums=True))
        return [next(units)], units
    except Exception:
        return [], iter(())  # It is empty or not ready. If it is broken, it raises again in its own pass.


def _copy_of(stream: Any) -> Any:
    """Copy a stream's state, but not the data that it holds in memory."""
    values = stream if isinstance(stream, list | tuple) else getattr(stream, "__dict__", {}).values()
    is_large = (Tensor, np.ndarray, nn.Module, tuple)
    return copy.deepcopy(stream, {id(value): value for value in values if isinstance(value, is_large)})


class _Describe:
    """Replaces a loader's ``collate_fn``, in its processes too, and wraps each sample or batch in a ``Unit``."""

    def __init__(self, collate: Callable[[Any], Any] | None, reading: Reading, is_batched: bool) -> None:
        self._collate, self._reading, self._is_batched = collate, reading, is_batched
        self._generators = PrivateGenerators()
        self._at_start: object = None
        self._calls = 0

    def note_start(self) -> None:
        self._at_start = self._position()

    def __call__(self, given: Any) -> Unit:
        samples = given if self._is_batched else [given]
        unit = self.unit(given, samples, len(samples) if self._is_batched or self._reading.by_sample else None)
        if self._collate is None:
            return unit
        info = get_worker_info()
        step = self._reading.first_step + (self._calls if info is None else self._calls * info.num_workers + info.id)
        self._calls += 1
        with self.collating(step):
            return unit._replace(data=self._collate(given))

    def collating(self, step: int) -> AbstractContextManager[None]:
        seed = self._reading.collate_seed
        return nullcontext() if seed is None else self._generators.seeded(derive(seed, step))

    def unit(self, data: Any, samples: list[Any], size: int | None) -> Unit:
        has_drawn, self._at_start = self._at_start is not None and self._at_start != self._position(), None
        found = [list(leaves(sample)) for sample in samples] if self._reading.with_checksums else []
        nbytes = sum(size_of(leaf) for sample in found for leaf in sample)
        return Unit(data, size, [list(map(checksum, sample)) for sample in found], nbytes, has_drawn)

    def _position(self) -> object:
        with random_state.preserved():
            return self._generators.next_draws()


class _Start:
    """Takes the place of a loader's ``worker_init_fn``, to note where the generators are when the stream starts."""

    def __init__(self, own: Callable[[int], None] | None, describe: _Describe) -> None:
        self._own, self._describe = own, describe

    def __call__(self, worker_id: int) -> None:
        if self._own is not None:
            self._own(worker_id)
        self._describe.note_start()
