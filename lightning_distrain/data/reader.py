"""Wraps a loader of any kind, indexed or stream, to read this worker's share of it."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data import growth, starts
from lightning_distrain.data.batch import Batch, Pass
from lightning_distrain.data.comparison import check_same_data
from lightning_distrain.data.growth import Dealing
from lightning_distrain.data.indexed import IndexedSource
from lightning_distrain.data.loader import (
    batch_size_of_loader,
    deal_among,
    distributed_sampler_of,
    is_indexed,
    is_stateful,
    length_of,
    sharded,
    shards_of,
)
from lightning_distrain.data.shares import Shares
from lightning_distrain.data.stream import StreamSource
from lightning_distrain.data.stream_units import copy_of
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import WorkerRandom


def shared_out(loader: Any, comm: Communicator, shares: Shares, shard: bool, **options: Any) -> Any:
    """Return a loader of this worker's share of an indexed data set, or any other loader as it is."""
    if not is_indexed(loader) or shards_of(loader) is not None:
        return loader
    if (sampler := distributed_sampler_of(loader)) is not None:
        job, sharers = comm.job, comm.layout.batch_sharers
        if getattr(sampler, "num_replicas", None) in (comm.place.data_size, job.founding.world_size // sharers):
            check_same_data(loader, comm)
            has_changed = Shares.of_present(comm).made_by is not None or sampler.num_replicas != shares.count
            if type(sampler) is DistributedSampler and has_changed:
                deal_among(sampler, shares.own or 0, shares.count)
        return loader
    if not shard:
        return loader
    share = sharded(loader, comm, shares, **options)
    check_same_data(loader, comm)
    return share


class Reader:
    """Yields one share's batches with their sizes, pass after pass. Every worker must make one."""

    def __init__(
        self,
        loader: Any,
        comm: Communicator,
        random: WorkerRandom,
        shard: bool,
        name: str,
        shares: Shares,
        users_shares: Shares | None = None,
    ) -> None:
        """Wrap a loader from ``shared_out``. With ``shard``, split a stream that is the same on all workers.

        ``name`` must be the same on all workers. Pass ``users_shares`` if user code saw other ranks than ``shares``.
        """
        self.loader, self.shards, self.name, self.comm = loader, shards_of(loader), name, comm
        self.stream = None if is_indexed(loader) else StreamSource(loader, comm, random, shares, may_split=shard)
        self.longest: int | None = None
        """The most batches that any worker has in a pass, if the workers have agreed on that."""
        self.remake: Callable[[], Any] | None = None
        """A function that makes the loader again by running the user's code."""
        self.at_start = loader
        """The loader as it was when the pass began."""
        if self.shards is not None and not self.shards.is_whole:
            shares = replace(shares, count=len(self.shards.sizes))
        self._shares, self._users_shares, self._random = shares, users_shares or shares, random
        self._indexed: IndexedSource | None = None
        self._is_twin = False
        self._founders_shares = shares
        self._founders_sizes: tuple[int, ...] | None = None
        """The sizes from before the data was first dealt anew."""
        if self.is_split_by_user:
            starts.post_outline(self)
        if self.stream is not None:
            self.stream.differs_from_lost = partial(starts.differs_from_lost, weakref.proxy(self))
            self.stream.set_up()

    @property
    def is_undecided(self) -> bool:
        """Whether it is a stream that the workers compare at the start of its first pass."""
        return self.stream is not None and self.stream.split is None

    @property
    def is_split_by_user(self) -> bool:
        """Whether only the user's code knows what each share is. It may also be the same data on all workers."""
        if self.stream is not None:
            return not self.stream.is_shared_out
        sampler = distributed_sampler_of(self.loader)
        is_plain = type(sampler) is DistributedSampler and sampler.num_replicas == self._shares.count
        return self.shards is None and not is_plain

    @property
    def shares(self) -> Shares:
        return self._users_shares if self.is_split_by_user else self._shares

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """Each share's batch size, if we make the batches and so can cut them."""
        if self.stream is not None:
            return self.stream.sizes if self.stream.deals_samples else None
        return None if self.shards is None else self.shards.sizes

    def length(self) -> int | None:
        """Return the number of this worker's batches in a pass, or None if it is unknown."""
        with self.showing():
            return length_of(self.loader) if self.stream is None else self.stream.length()

    def showing(self, share: int | None = None) -> AbstractContextManager[None]:
        """Return a context in which the user's code sees the rank that belongs to the share."""
        job, sharers, shares = self.comm.job, self.comm.layout.batch_sharers, self.shares
        if job.members is None or not self.is_split_by_user:
            return nullcontext()
        share = (shares.own or 0) if share is None else share
        return job.showing(share * sharers + job.founding.rank % sharers, shares.count * sharers)

    def open(self, current: Pass) -> Iterator[Batch]:
        if self.shares.own is None and self.stream is not None:
            self.stream.compare(current)  # It needs every worker.
        if self.shares.own is None and not (current.is_training and self.sizes):
            return iter(())
        if self.comm.job.members is None or self.shards is not None:
            return self._open(current)
        is_at_top = not current.first_step and (self.stream is None or self.stream.starts_at_top)
        order = starts.order_of(self.loader) if is_at_top and not self._is_twin else None
        if order is not None and is_stateful(getattr(self.loader, "dataset", None)):
            self.at_start = copy_of(self.loader)
        with self.showing():
            return self._read(self._open(current), current, order)

    def for_share(
        self, share: int, loader: Any, part: tuple[int, int] = (0, 1), random_of: int | None = None
    ) -> "Reader":
        """Return a reader of another share, for which ``loader`` has been made. It needs no other worker."""
        twin = copy.copy(self)
        twin.loader, twin.shards, twin._indexed, twin._is_twin = loader, shards_of(loader), None, True
        twin._shares = twin._users_shares = Shares(self.shares.count, share)
        twin._random = self._random.for_share(share if random_of is None else random_of)
        if self.stream is not None:
            twin.stream = self.stream.for_share(share, part, loader, twin._random)
        if twin.shards is not None:
            twin.shards.rank, twin.shards.part, twin.shards.is_same_pass = share, part, True
        return twin

    def share_among_present(self) -> None:
        """Divide the next pass among the present workers, as asynchronous ones cannot take over batches in a pass."""
        if self.is_split_by_user or self.shards is not None:
            return
        self._shares = shares = Shares.of_present(self.comm)
        if self.stream is not None:
            self.stream.shares = shares
        elif (sampler := distributed_sampler_of(self.loader)) is not None:
            deal_among(sampler, shares.own or 0, shares.count)

    @property
    def founders_sizes(self) -> tuple[int, ...] | None:
        return self._founders_sizes or self.sizes

    def deal_among_present(self) -> bool:
        """Divide each step's samples among the present workers of a job that can grow. Return whether that is new."""
        job, sizes = self.comm.job, self.founders_sizes
        return sizes is not None and self._deal(growth.deal(sizes, tuple(job.members or ()), tuple(job.slots or ())))

    def _deal(self, dealing: Dealing) -> bool:
        if dealing == (self.sizes, self._shares.made_by):
            return False
        self._founders_sizes = self.founders_sizes
        owners, me = dealing.owners, self.comm.job.worker_id
        own = owners.index(me) if owners is not None and me in owners else None
        self._shares = shares = self._founders_shares if owners is None else Shares(len(owners), own, owners)
        if self.stream is not None:
            self.stream.shares, self.stream.sizes = shares, dealing.sizes
        elif self.shards is not None:
            self.shards.rank, self.shards.sizes = shares.own or 0, dealing.sizes
            if type(batches := self.loader.batch_sampler) is BatchSampler:  # It makes an evaluation's batches.
                batches.batch_size = self.shards.items_per_batch = dealing.sizes[self.shards.rank]
        return True

    def first_batch(self) -> Batch | None:
        """Return any batch, for a worker that needs a stand-in before it has had one. It needs no other worker."""
        with random_state.preserved(), self.showing():
            if self.stream is not None:
                return self.stream.first_batch()
            if self.shards is not None:
                self.shards.stand_in = True
            try:
                return next(self._open(Pass(0)), None)
            finally:
                if self.shards is not None:
                    self.shards.stand_in = False

    def close(self) -> None:
        """End the loader's persistent processes."""
        self._indexed = None
        if self.stream is not None:
            self.stream.close()

    def report(self) -> dict[str, Any]:
        """Return what a joiner must know about this loader."""
        owner = self.stream or self.shards
        return {
            "sizes": None if owner is None else list(owner.sizes),
            "seed": None if self.shards is None else self.shards.seed,
            "stream": None if self.stream is None else self.stream.decision(),
            "made_by": self._users_shares.made_by,
            "notes": starts.known_notes(self),
        } | ({} if self._founders_sizes is None else {"dealt": (self._founders_sizes, self._shares.made_by)})

    def adopt(self, report: dict[str, Any]) -> None:
        """Take the batch sizes, seed, split and notes from another worker's ``report``."""
        if (owner := self.stream or self.shards) is not None and report["sizes"]:
            owner.sizes = tuple(report["sizes"])
        if self.shards is not None:
            self.shards.seed = report["seed"]
        if self.stream is not None and report["stream"] and report["stream"]["split"]:
            self.stream.adopt(report["stream"])
        if (dealt := report.get("dealt")) is not None:
            self._founders_sizes = tuple(dealt[0])
            self._deal(Dealing(tuple(report["sizes"]), dealt[1] and tuple(dealt[1])))
        if report["made_by"] is not None:
            self._users_shares = Shares(len(report["made_by"]), None, tuple(report["made_by"]))
        starts.keep_notes(self, report["notes"])

    def too_small_for(self, report: dict[str, Any]) -> str | None:
        """Return a message if this worker's batch size is too small for its share in ``report``, else None."""
        own, [sizes, *_] = batch_size_of_loader(self.loader), report.get("dealt", [report["sizes"]])
        is_dealt = self.shards is not None or (report["stream"] or {}).get("by_sample")
        if is_dealt and own is not None and (len(sizes) > 1 or self.comm.job.founding.most_hosts):
            share = self._shares.own
            whose = "the others have" if share is None else "the worker that it replaces had"
            if own < (size := min(sizes) if share is None else sizes[share]):
                return f"its batch size is {own}, and {whose} {size}"
        return None

    def _open(self, current: Pass) -> Iterator[Batch]:
        if self.stream is not None:
            return self.stream.open(current)
        # Made late, because Lightning gives the loader its worker_init_fn after the set-up.
        self._indexed = self._indexed or IndexedSource(self.loader, self._random)
        return self._indexed.open(current)

    def _read(self, batches: Iterator[Batch], current: Pass, order: dict[str, Any] | None) -> Iterator[Batch]:
        while True:
            with self.showing():
                batch = next(batches, None)
            if order is not None:
                starts.post_start(self, current, order, batch)
            if batch is None:
                return
            order = None
            yield batch
