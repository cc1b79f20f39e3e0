"""One pass over evaluation data, in which the workers take whole batches in turn, as they do under Accelerate."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import plain
from lightning_distrain.data.batch import copy_containers
from lightning_distrain.data.loader import altered, distributed_sampler_of, is_indexed, length_of
from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.rng.worker_random import advance

_NONE = object()


class EvaluationPass:
    """Yields this worker's batches. Each batch counts once, and those of a lost worker are dealt again at the end.

    If the loop has collectives, a worker that has no batch in the last round gets a stand-in, which counts for nothing.
    """

    def __init__(self, loader: Any, comm: Communicator, skipped_rounds: int = 0) -> None:
        self.number: int | None = None
        """The number of the current batch in the loader, or None for a stand-in."""
        self.has_collectives = False
        self._loader, self._comm = loader, comm
        self._delivered = set(range(skipped_rounds * comm.world_size))
        """The batches whose results all workers have, so that they outlast their worker."""
        self._in_this_round: set[int] | None = None
        self._total = 0

    def __iter__(self) -> Iterator[Any]:
        if self._comm.job.is_detached or distributed_sampler_of(self._loader) is not None:
            self.number = -1
            yield from itertools.islice(self._loader, 1 if self._comm.job.is_detached else None)
            return
        # The workers' batches draw different amounts, and training needs one state of the generator on all.
        generator, own, done = torch.get_rng_state(), list[int](), set(self._delivered)
        order, is_complete = self._agree_on_order(), False
        while not is_complete:
            yield from self._deal(order, done, own)
            totals, lists = zip(*self._comm.all_gather_object("an evaluation's end", (self._total, own)), strict=True)
            _check_same_length(totals)
            is_complete = len(done := self._delivered.union(*lists)) >= self._total
        torch.set_rng_state(generator)
        advance()

    def note_delivery(self, numbers: Collection[int | None]) -> None:
        """Record that all workers have got the results of these batches."""
        real = {each for each in numbers if each is not None and each >= 0}
        if self._in_this_round not in (None, real):
            raise CommunicationError(
                "A worker was lost between two gathers of one evaluation batch, so their results do not belong "
                "together. Gather everything in one call, as in gather_for_metrics((predictions, labels)).",
                on_all_workers=True,
            )
        self._in_this_round = real
        self._delivered |= real

    def _agree_on_order(self) -> list[Any] | None:
        """Return worker 0's batches of indices, or None for a loader that has to be read from its start."""
        loader = self._loader
        order = list(loader.batch_sampler) if is_indexed(loader) and loader.batch_sampler is not None else None
        is_known = order is None or (isinstance(loader.sampler, SequentialSampler) and loader.batch_size is not None)
        own = length_of(getattr(loader, "dataset", None)), getattr(loader, "batch_size", None)
        lengths, sizes = zip(*self._comm.all_gather_object("an evaluation's start", own), strict=True)
        _check_same_length(lengths)
        if order is None and len(set(sizes)) > 1:
            raise ConfigurationError(
                f"An evaluation stream needs one batch size on all workers, but they have {list(sizes)}.",
                on_all_workers=True,
            )
        if is_known and len(set(sizes)) == 1:
            return order
        return list(self._comm.all_gather_object("an evaluation's order", plain(order))[0])

    def _deal(self, order: list[Any] | None, done: set[int], own: list[int]) -> Iterator[Any]:
        rank, size = self._comm.rank, self._comm.world_size
        rounds = self._read_all(done, rank, size) if order is None else self._read_own(order, done, rank, size)
        last = _NONE
        for self.number, batch in rounds:
            self._in_this_round = None
            if self.number is not None:
                own.append(self.number)
                last = copy_containers(batch)
                yield batch
            elif self.has_collectives or not self._has_had_a_round(size):
                yield next(iter(self._loader)) if last is _NONE else last

    def _has_had_a_round(self, size: int) -> bool:
        return self._total > size

    def _read_own(self, order: list[Any], done: set[int], rank: int, size: int) -> Iterator[tuple[int | None, Any]]:
        self._total = len(order)
        left = [number for number in range(len(order)) if number not in done]
        mine = left[rank::size]
        yield from zip(mine, altered(self._loader, batch_sampler=[order[number] for number in mine]), strict=True)
        if len(mine) * size < len(left):
            yield None, None

    def _read_all(self, done: set[int], rank: int, size: int) -> Iterator[tuple[int | None, Any]]:
        dealt = 0
        for number, batch in enumerate(self._loader):
            self._total = max(self._total, number + 1)
            if number not in done:
                dealt += 1
                if (dealt - 1) % size == rank:
                    yield number, batch
        if 0 < dealt % size <= rank:
            yield None, None


def _check_same_length(lengths: Collection[int | None]) -> None:
    if len(set(lengths)) > 1:
        raise ConfigurationError(
            f"The evaluation data has different lengths on the workers ({list(lengths)}). Give all workers all of it.",
            on_all_workers=True,
        )
