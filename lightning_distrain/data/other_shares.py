"""Makes readers for shares of a loader that belong to other workers."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_distrain.data import starts
from lightning_distrain.data.batch import Batch, Pass
from lightning_distrain.data.loader import (
    altered,
    batch_size_of_loader,
    deal_among,
    distributed_sampler_of,
    is_indexed,
    seeded_for_rank,
    with_shards,
)
from lightning_distrain.data.order import copy_of_sampler
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.stream_comparison import BY_SHARDS
from lightning_distrain.data.stream_units import copy_of
from lightning_distrain.rng import random_state

_Maker = Callable[[int], Any]


class OtherShares:
    """Reads other workers' shares during one pass. If only the user's code knows a share, that code is run with the
    share's rank, and the result is used only if it begins with the batch that the share's owner began with."""

    def __init__(self, reader: Reader, current: Callable[[], Pass]) -> None:
        self._reader, self._current = reader, current
        self._makers: dict[int, _Maker | None] = {}

    def can_read(self, share: int) -> bool:
        if share not in self._makers:
            with random_state.preserved():
                self._makers[share] = next((each for each in self._candidates() if self._is_right(each, share)), None)
        return self._makers[share] is not None

    def begins_otherwise(self, note: dict[str, Any] | None) -> bool:
        """Return whether this worker's own share, read from its start, is seen to differ from the noted pass."""
        own = self._reader.shares.own
        with random_state.preserved():
            return self._begins_as(note, self._copied, own, own) is False

    def reader(self, share: int, part: tuple[int, int] = (0, 1)) -> tuple[Reader, int]:
        """Return a reader of this worker's own share or of one that it ``can_read``, and the seed of its pass."""
        reader, current = self._reader, self._current()
        maker = self._makers[share] if self.can_read(share) else None
        twin = reader.for_share(share, reader.loader if maker is None else maker(share), part)
        note = None if reader.shards is not None else starts.start_of(reader, share)
        if note is not None and note["number"] == current.number and reader.is_split_by_user:
            return self._as_at(note, twin), note["seed"]
        if reader.shards is None and twin.loader is not reader.loader:
            own = starts.start_of(reader, reader.shares.own)
            starts.load_order(twin.loader, starts.order_of(reader.loader) if own is None else own["order"])
        return twin, current.seed

    def open(self, share: int) -> Iterator[Batch]:
        twin, seed = self.reader(share)
        return twin.open(replace(self._current(), seed=seed))

    def _candidates(self) -> Iterator[_Maker]:
        yield self._copied
        if self._reader.remake is not None and self._reader.shards is None:
            yield self._remade

    def _is_right(self, maker: _Maker, share: int) -> bool:
        reader = self._reader
        if reader.shards is not None:
            return reader.shards.shared_order is None or reader.shards.shared_order.is_whole
        if not reader.is_split_by_user and (reader.stream is None or reader.stream.split == BY_SHARDS):
            return True
        if not reader.is_split_by_user:  # All workers read this stream, so a copy must repeat this worker's start.
            return self._begins_as_noted(maker, reader.shares.own, reader.shares.own) is True
        if starts.start_of(reader, share) is not None:
            return self._begins_as_noted(maker, share, share) is True
        # The share's worker was lost before it began.
        if reader.shares.made_by is not None or None in starts.founders_outlines(reader):
            return False
        if starts.is_known_to_differ(reader):
            return maker == self._remade and self._has_outline(share)
        own = reader.shares.own
        return self._begins_as_noted(maker, own, own) is True and self._begins_as_noted(maker, share, own) is False

    def _begins_as_noted(self, maker: _Maker, share: int | None, noted_for: int | None) -> bool | None:
        """Return whether ``maker``'s loader for ``share`` begins as ``noted_for`` did, or None if it can't be tried."""
        return self._begins_as(starts.start_of(self._reader, noted_for), maker, share, noted_for)

    def _begins_as(
        self, note: dict[str, Any] | None, maker: _Maker, share: int | None, noted_for: int | None
    ) -> bool | None:
        reader, own_size = self._reader, batch_size_of_loader(self._reader.loader)
        if note is None or share is None or (note["batch_size"] or 0) > (own_size or math.inf):
            return None
        epoch = starts.order_of(reader.loader)["epochs"][-1]
        try:
            twin = self._as_at(note, reader.for_share(share, maker(share), random_of=noted_for))
            earlier = Pass(note["seed"], note["number"], 0, note["is_training"], self._current().tail)
            return bool(starts.checksum_of(next(twin.open(earlier), None)) == note["checksum"])
        except Exception:
            return None  # Its files may be on the lost host.
        finally:
            if is_indexed(reader.loader):  # The copy shares the data set.
                starts.load_order(reader.loader, {"epochs": [None, None, epoch], "generators": []})

    def _has_outline(self, share: int) -> bool:
        try:
            return starts.outline_of(self._remade(share)) == starts.founders_outlines(self._reader)[share]
        except Exception:
            return False

    def _as_at(self, note: dict[str, Any], twin: Reader) -> Reader:
        starts.load_order(twin.loader, note["order"])
        if twin.stream is not None and note["stream"] is not None:
            twin.stream.adopt(note["stream"])
        return twin

    def _copied(self, share: int) -> Any:
        reader, loader = self._reader, self._reader.loader
        if reader.shards is not None:
            return self._seeded(with_shards(loader, copy.copy(reader.shards)), share)
        if reader.stream is not None:
            is_by_shards = reader.stream.split == BY_SHARDS
            return self._seeded(altered(loader) if is_by_shards else copy_of(reader.at_start), share)
        batches = None if loader.batch_sampler is None else copy_of_sampler(loader.batch_sampler)
        inner = getattr(batches, "sampler", None)
        twin = altered(
            loader, batch_sampler=batches, sampler=copy_of_sampler(loader.sampler) if inner is None else inner
        )
        if (sampler := distributed_sampler_of(twin)) is not None and reader.is_split_by_user:
            sampler.rank = share
        elif sampler is not None:
            deal_among(sampler, share, reader.shares.count)
        return self._seeded(twin, share)

    def _remade(self, share: int) -> Any:
        reader, job = self._reader, self._reader.comm.job
        assert reader.remake is not None
        with reader.showing(share), job.alone(), random_state.preserved():
            loader = reader.remake()
        if isinstance(loader, DataLoader):
            loader = altered(loader, worker_init_fn=loader.worker_init_fn or reader.loader.worker_init_fn)
        return self._seeded(loader, share)

    def _seeded(self, loader: Any, share: int) -> Any:
        if isinstance(loader, DataLoader):
            vars(loader).update(worker_init_fn=seeded_for_rank(loader.worker_init_fn, share), persistent_workers=False)
        return loader
