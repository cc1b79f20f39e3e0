"""Gives each worker its own random numbers for its own samples, and keeps all other draws equal across workers.

A worker's own numbers come from a seed that is derived from the global torch generator and the worker's share. So they
need no state: whatever restores that generator, such as a resume or activation checkpointing, repeats them.
"""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.rng import random_state, seeds


def derive(seed: int, *parts: object) -> int:
    """Derive a new seed from ``seed``, a different one for each value of ``parts``."""
    return zlib.crc32(repr((seed, *parts)).encode())


def seed_from_state() -> int:
    """Return a seed that depends on the state of torch's generator, without drawing from it."""
    return zlib.crc32(torch.get_rng_state().numpy().data)


def advance() -> None:
    """Draw one number from torch's generator, as a ``DataLoader`` does when it starts."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


def agree_on_seeds(comm: Communicator) -> None:
    """Seed the generators that the user has not seeded with one seed on all workers. Every worker must call it."""
    if comm.job.founding.is_alone:
        return
    own = {
        "torch": (seeds.is_torch_seeded(), seed_from_state()),
        "numpy": (seeds.is_numpy_seeded(), zlib.crc32(np.random.get_state(False)["state"]["key"].data)),
        "python": (seeds.is_python_seeded(), hash(random.getstate()[1])),
    }
    reports = comm.all_gather_object("the agreement on a seed", own)
    seeded = {name for name in own if any(report[name][0] for report in reports)}
    differing = {name for name in own if len({report[name][1] for report in reports}) > 1}
    seed = reports[0]["torch"][1]
    # A GPU's generator has an automatic seed of its own.
    if "torch" not in seeded and ("torch" in differing or comm.device.type != "cpu"):
        seeds.seed_torch(seed)
    if "numpy" in differing - seeded:
        seeds.seed_numpy(seed)
    # If torch or NumPy was seeded by rank, Python may have been too, unnoticed before the import.
    if "python" in differing and not seeded & differing:
        seeds.seed_python(seed)


class PrivateGenerators:
    """Generators that take the place of torch's, NumPy's and Python's global ones for a while."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self._numpy = np.random.MT19937(0)
        self._left_at: tuple[Any, ...] | None = None

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Draw from ``seed`` inside the block."""
        outer = self._get()
        try:
            set_bit_generator(self._numpy)  # A hundred times faster than copying NumPy's state.
            self._seed(seed)
            yield
        finally:
            self._set(outer)

    @contextmanager
    def continued(self, seed: int) -> Iterator[None]:
        """Draw from ``seed`` in the first such block, and go on in each later one from where the last ended."""
        with self.seeded(seed) if self._left_at is None else self._resumed(self._left_at):
            yield
            self._left_at = self._get()

    def has_drawn(self, seed: int) -> bool:
        """Return whether anything was drawn in a ``seeded`` block. Call it at the end of that block."""
        after = self.next_draws()
        self._seed(seed)
        return after != self.next_draws()

    def next_draws(self) -> tuple[object, ...]:
        """Return values that identify the generators' states. This advances NumPy's and Python's generators."""
        on_device = None if self._device is None else torch.get_device_module(self._device).get_rng_state(self._device)
        return seed_from_state(), np.random.random(), random.random(), None if on_device is None else on_device.tolist()

    @contextmanager
    def _resumed(self, state: tuple[Any, ...]) -> Iterator[None]:
        outer = self._get()
        try:
            self._set(state)
            yield
        finally:
            self._set(outer)

    def _seed(self, seed: int) -> None:
        random_state.seed_all(seed)
        if self._device is not None:
            torch.get_device_module(self._device).manual_seed(seed)

    def _get(self) -> tuple[Any, ...]:
        on_device = None if self._device is None else torch.get_device_module(self._device).get_rng_state(self._device)
        return torch.get_rng_state(), get_bit_generator(), random.getstate(), on_device

    def _set(self, state: tuple[Any, ...]) -> None:
        torch.set_rng_state(state[0])
        set_bit_generator(state[1])
        random.setstate(state[2])
        if self._device is not None:
            torch.get_device_module(self._device).set_rng_state(state[3], self._device)


class WorkerRandom:
    """Runs blocks of the user's code on this worker's own random numbers.

    Workers that share a batch get the same numbers. A job of one worker draws from the global generators as usual.
    """

    def __init__(self, comm: Communicator) -> None:
        self.is_independent = True
        """False in a run that was resumed from a checkpoint of format 1, whose workers drew the same numbers."""
        self.forwards_that_drew = 0
        self.batch_share: int | None = None
        """The share that the current batch is from, if that is not this worker's own."""
        self._comm = comm
        self._share = comm.job.founding.further_slot or comm.layout.place(comm.job.founding).data_rank
        self._generators = PrivateGenerators(comm.device)
        self._thread = threading.get_ident()
        self._is_inside = False

    @property
    def is_on(self) -> bool:
        """Whether workers get their own numbers. False in other threads, as all share the global generators."""
        founding = self._comm.job.founding
        has_peers = founding.world_size > self._comm.layout.batch_sharers or founding.most_hosts > 0
        return self.is_independent and has_peers and threading.get_ident() == self._thread

    def own_seed(self, seed: int, *parts: object) -> int:
        return derive(seed, self._share, *parts)

    def for_share(self, share: int) -> "WorkerRandom":
        """Return the ``WorkerRandom`` with which that share's own worker loads its batches."""
        twin = WorkerRandom(self._comm)
        twin.is_independent, twin._share = self.is_independent, share
        return twin

    def block(self, seed: int, *parts: object) -> AbstractContextManager[None]:
        """Draw numbers that depend only on the arguments and the share. The global generators do not move."""
        return self._block_if_on(self.own_seed(seed, *parts))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run a training step on this worker's own numbers. The global generator always moves by one draw."""
        with self._block_if_on(self._batch_seed()):
            yield
        if self.is_on:
            advance()

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Run a forward pass on this worker's own numbers. If it draws any, the global generator moves by one draw."""
        if not self.is_on or self._is_inside:
            yield
            return
        with self._block(seed := self._batch_seed()):
            yield
            has_drawn = self._generators.has_drawn(seed)
        if has_drawn:
            self.forwards_that_drew += 1
            advance()

    def level(self, draws: int) -> None:
        """Advance the global generator as far as on the worker with the most forward passes that drew numbers.
        ``draws`` is this worker's count of them. Every worker must call it."""
        if self.is_on:
            for _ in range(max(self._comm.all_gather_object("the end of an evaluation", draws)) - draws):
                advance()

    def _batch_seed(self) -> int:
        return derive(seed_from_state(), self._share if self.batch_share is None else self.batch_share)

    def _block_if_on(self, seed: int) -> AbstractContextManager[None]:
        return self._block(seed) if self.is_on and not self._is_inside else nullcontext()

    @contextmanager
    def _block(self, seed: int) -> Iterator[None]:
        self._is_inside = True
        try:
            with self._generators.seeded(seed):
                yield
        finally:
            self._is_inside = False
