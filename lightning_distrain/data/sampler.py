"""Deals one process's order of samples out to the workers, each sample once."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import Sampler

from lightning_distrain.data.dealing import Tail, places
from lightning_distrain.data.order import SharedOrder, parts_of, seeded_order


class ShardSampler(Sampler[Any]):
    """Worker r of n takes items r, r + n, ... of ``source``: indices, or whole batches of a custom batch sampler.

    So the workers' batches of one step are together the batch that one process would have had. Nothing is padded.
    A worker with a smaller batch size leaves the rest of each step to the others.
    ``source`` draws from generators that are seeded alike on all workers, from ``seed`` and the epoch.
    """

    def __init__(
        self, source: Iterable[Any], rank: int, world_size: int, seed: int, items_per_batch: int, drop_last: bool
    ) -> None:
        self.source = source
        self.rank, self.seed = rank, seed
        self.items_per_batch, self.drop_last = items_per_batch, drop_last
        self.sizes = (items_per_batch,) * world_size
        """The number of items that each share gets in a step."""
        self.part = 0, 1
        """The part of each batch to yield, as its index and the number of parts."""
        self.shared_order: SharedOrder | None = None
        self.epoch = 0
        self.variant: tuple[int, ...] = ()
        """An extra seed that gives each of several loaders, and each cycle of a short one, its own order."""
        self.offset = 0
        """The number of items used before a resume. They are the first in the order, apart from ``owed``."""
        self.owed: list[int] = []
        """The places of earlier items that have not been trained on. They come first."""
        self.is_same_pass = False
        """Whether the next iteration continues a pass that has begun, here or before a checkpoint."""
        self.yields_batches = False
        """Whether each item is a whole batch of a custom batch sampler."""
        self.is_whole = False
        """Whether the sampler has the length of the whole data, however many workers there are."""
        self.stand_in = False
        """Whether to yield only the epoch's first batch, as a stand-in for a worker whose share is empty."""
        self.queue: Iterable[int] | None = None
        """The ascending indices of the batches to yield instead of a fixed share."""

    @property
    def sampler(self) -> "ShardSampler":
        """The sampler itself, because Lightning looks here for ``set_epoch`` on a batch sampler."""
        return self

    @property
    def items_per_step(self) -> int:
        return sum(self.sizes)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for part in parts_of(self.source):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def remaining(self, offset: int = 0) -> int:
        """Return the number of items from ``offset`` on, for all workers together."""
        items = max(0, len(self.source) - offset)  # type: ignore[arg-type]
        return items - items % self.items_per_step if self.drop_last else items

    def steps(self, offset: int = 0) -> int:
        return math.ceil(self.remaining(offset) / self.items_per_step)

    def is_uneven(self, tail: Tail) -> bool:
        """Return whether some workers have no batch in the last step."""
        count = self.remaining() % self.items_per_step
        return count > 0 and not all(places(count, self.sizes, rank, tail) for rank in {0, len(self.sizes) - 1})

    def __len__(self) -> int:
        steps, rest = divmod(self.remaining(), self.items_per_step)
        return steps * self.sizes[self.rank] + len(places(rest, self.sizes, self.rank))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.batches(lambda: Tail.EVEN))

    def batches(self, tail: Callable[[], Tail]) -> Iterator[list[Any]]:
        """Yield this worker's items of each step in which it has any. ``tail`` is asked when a step is short."""
        # Not a generator: a loader may read it only after these attributes have been set for something else.
        order = seeded_order(self.source, [self.seed, self.epoch], self.variant)
        if self.stand_in:
            return filter(None, [list(itertools.islice(order, self.items_per_batch))])
        if self.shared_order is not None:
            order = self.shared_order.follow(order, self.is_same_pass)
        if self.queue is not None:
            return self._pick(order, self.queue)
        owed, start = set(self.owed), self.offset + len(self.owed)
        return self._deal((item for place, item in enumerate(order) if place >= start or place in owed), tail)

    def fetch_order(self) -> None:
        """Get worker 0's order for the next pass now, if it is to be sent. Every worker must call it."""
        if self.shared_order is not None:
            next(
                self.shared_order.follow(seeded_order(self.source, [self.seed, self.epoch], self.variant), False), None
            )
            self.is_same_pass = True

    def rest(self, offset: int, owed: list[int], steps: int) -> tuple[int, list[int]]:
        """Return ``offset`` and ``owed`` as they will be after ``steps`` more steps."""
        return offset + steps * self.items_per_step, owed[max(0, steps) * self.items_per_step :]

    def _pick(self, order: Iterator[Any], queue: Iterable[int]) -> Iterator[list[Any]]:
        size, passed = self.items_per_batch, 0
        for index in queue:
            skipped, passed = (index - passed) * size, index + 1
            batch = list(itertools.islice(order, skipped, skipped + size))
            if batch and (len(batch) == size or not self.drop_last):
                yield batch
            if len(batch) < size:
                return

    def _deal(self, order: Iterator[Any], tail: Callable[[], Tail]) -> Iterator[list[Any]]:
        while step := list(itertools.islice(order, self.items_per_step)):
            is_full = len(step) == self.items_per_step
            own = places(len(step), self.sizes, self.rank, Tail.EVEN if is_full else tail())
            if (own := own[self.part[0] :: self.part[1]]) and (is_full or not self.drop_last):
                yield [step[place] for place in own]
