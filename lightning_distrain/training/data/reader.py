"""A loader that has been set up for the job, of whatever kind."""

from collections.abc import Iterator
from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.training import random_state
from lightning_distrain.training.data.batch import Batch, Pass
from lightning_distrain.training.data.comparison import check_same_data
from lightning_distrain.training.data.indexed import IndexedSource
from lightning_distrain.training.data.stream import StreamSource
from lightning_distrain.training.loader import (
    distributed_sampler_of,
    follow_members,
    is_indexed,
    length_of,
    sharded,
    shards_of,
)
from lightning_distrain.training.worker_random import WorkerRandom


def shared_out(loader: Any, courier: Courier, shard: bool, **options: Any) -> Any:
    """Return a loader of this worker's share of an indexed data set, or any other loader as it is."""
    if not is_indexed(loader) or shards_of(loader) is not None:
        return loader
    if (sampler := distributed_sampler_of(loader)) is not None:
        if getattr(sampler, "num_replicas", None) == courier.place.data_size:
            check_same_data(loader, courier)
        follow_members(loader, courier)
        return loader
    if not shard:
        return loader
    share = sharded(loader, courier, **options)
    check_same_data(loader, courier)
    return share


class Reader:
    """Yields this worker's batches with their sizes, pass after pass. Every worker must make one."""

    def __init__(self, loader: Any, courier: Courier, random: WorkerRandom, shard: bool) -> None:
        """``loader`` comes from ``shared_out``. ``shard``: a stream that is the same on all workers is split."""
        self.loader, self.shards = loader, shards_of(loader)
        self.stream = None if is_indexed(loader) else StreamSource(loader, courier, random, may_split=shard)
        self.longest: int | None = None
        """The most batches that any worker has in a pass, if the workers have agreed on that."""
        self._random = random
        self._indexed: IndexedSource | None = None
        if self.stream is not None:
            self.stream.set_up()

    @property
    def is_undecided(self) -> bool:
        """Whether it is a stream that the workers compare at the start of its first pass."""
        return self.stream is not None and self.stream.split is None

    def length(self) -> int | None:
        """Return this worker's batches in a pass."""
        return length_of(self.loader) if self.stream is None else self.stream.length()

    def open(self, current: Pass) -> Iterator[Batch]:
        if self.stream is not None:
            return self.stream.open(current)
        # Only now, because Lightning gives the loader its worker_init_fn after the set-up.
        self._indexed = self._indexed or IndexedSource(self.loader, self._random)
        return self._indexed.open(current)

    def first_batch(self) -> Batch | None:
        """Return any batch, for a worker that needs a stand-in before it has had one. It needs no other worker."""
        with random_state.preserved():
            if self.stream is not None:
                return self.stream.first_batch()
            if self.shards is not None:
                self.shards.stand_in = True
            try:
                return next(self.open(Pass(0)), None)
            finally:
                if self.shards is not None:
                    self.shards.stand_in = False

    def close(self) -> None:
        """End the loader's persistent processes."""
        self._indexed = None
        if self.stream is not None:
            self.stream.close()

    def report(self) -> dict[str, Any]:
        """Return what workers that join must learn of this loader, and what the others must learn of theirs."""
        if self.stream is not None:
            return {"size": self.stream.batch_size, "stream": self.stream.decision()}
        return {"size": 1 if self.shards is None else self.shards.items_per_batch}

    def follow_reports(self, by_member: dict[str, dict[str, Any]]) -> None:
        """Take note of each present worker's ``report``."""
        if (owner := self.stream or self.shards) is not None:
            owner.sizes_by_member |= {member: report["size"] for member, report in by_member.items()}
        decisions = [report["stream"] for report in by_member.values() if report.get("stream", {}).get("split")]
        if self.stream is not None and self.stream.split is None and decisions:
            self.stream.adopt(decisions[0])
