"""Splits a stream that is the same on every worker, and leaves alone one that the user has split."""

import copy
import itertools
import math
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data import hugging_face
from lightning_distrain.data import stream_comparison as comparison
from lightning_distrain.data.batch import Batch, Pass
from lightning_distrain.data.dealing import Tail, places
from lightning_distrain.data.loader import altered, batch_size_of_loader, is_stateful, length_of, sizes_by_share
from lightning_distrain.data.shares import Shares
from lightning_distrain.data.stream_comparison import BY_SHARDS, IN_TURN, OWN
from lightning_distrain.data.stream_origin import Origin
from lightning_distrain.data.stream_units import Reading, Unit, Units, copy_of, probe, yields_what_it_collates
from lightning_distrain.log import log
from lightning_distrain.rng.worker_random import WorkerRandom, derive, seed_from_state

_STEPS_PER_CHECK = 100


class StreamSource:
    """Reads a stream. The workers compare the start of their streams once, and if all are the same, each takes a part.

    That part is some of the shards of a Hugging Face data set. Of any other stream, every worker reads everything and
    keeps only its turns, and the workers go on comparing what they have read.
    """

    def __init__(self, loader: Any, comm: Communicator, random: WorkerRandom, shares: Shares, may_split: bool) -> None:
        self._comm, self.shares = comm, shares
        self._batch_size = batch_size_of_loader(loader)
        has_peers = max(shares.count, Shares.of_founders(comm).count) > 1
        self.split: str | None = None if may_split and has_peers else OWN
        """How the stream is split. None until the workers have compared theirs."""
        self.sizes = (self.batch_size,) * shares.count
        """Each share's batch size."""
        self.differs_from_lost: Callable[[], bool] = lambda: False
        """A function that returns whether workers that were lost before the comparison had other streams."""
        self._by_sample = False
        self._name = ""
        self._seed: int | None = None
        self._origin = Origin()
        self._length: int | None = None
        """The number of units in this pass, once a split in turns has reached its end."""
        self._is_alone = may_split and not has_peers
        self._has_own_seed: bool | None = None
        self._begin_reading(loader, random)

    def _begin_reading(self, loader: Any, random: WorkerRandom) -> None:
        is_persistent = isinstance(loader, DataLoader) and loader.persistent_workers and not is_stateful(loader)
        # Persistent processes would keep our collate_fn if the user went through the loader.
        self._users_loader, self._loader = loader, altered(loader) if is_persistent else loader
        self._random, self._is_twin, self._part = random, False, (0, 1)
        self.recent: dict[int, Callable[[int, int, int], Batch | None]] | None = None
        """Unless None, a split in turns stores here, for each step, a function that makes any share's batch."""
        self._units: Units | None = None
        self._ahead: deque[Unit] = deque()
        """Units that were read for a comparison, or were owed at a resume, and are still to be used."""
        self._first_checksums: list[list[int]] | None = None
        """The first unit's checksums, kept to tell whether a reopened stream has restarted or continues."""
        self._borrowed: list[Unit] = []
        """The units that copies of the stream have read. If they share its source, the first pass lacks these."""
        self._passes: Counter[int] = Counter()
        self._is_open = False
        self._count = 0
        self.owes_first_step = False
        """Whether the stream has a batch for other workers, but none at all for this one."""
        self._loaded: dict[str, Any] | None = None

    @property
    def batch_size(self) -> int:
        return self._batch_size or 1

    @property
    def is_shared_out(self) -> bool:
        return self.split in (IN_TURN, BY_SHARDS)

    @property
    def is_ahead(self) -> bool:
        """Whether the loader's own state is past what has been used."""
        return bool(self._ahead)

    @property
    def deals_samples(self) -> bool:
        return self.split == IN_TURN and self._by_sample

    def for_share(self, share: int, part: tuple[int, int], loader: Any, random: WorkerRandom) -> "StreamSource":
        """Return a source that reads another share, or a part of each of its batches, through ``loader``."""
        twin = copy.copy(self)
        twin._begin_reading(loader, random)
        twin.shares, twin._is_twin, twin._part = Shares(self.shares.count, share), True, part
        return twin

    def length(self, used: int = 0) -> int | None:
        """Return this worker's steps in a pass, or None without a length. A split in turns skips ``used`` units."""
        if (length := length_of(self._loader)) is None or self.split != IN_TURN:
            return length
        units = (length_of(self._loader.dataset) or 0) if self._by_sample else length
        return (math.floor if self._drops_last else math.ceil)(max(0, units - used) / sum(self._shares()[1]))

    def set_up(self) -> None:
        """Decide the split now if the stream has a length, on which schedules depend. Every worker must call it."""
        if self.split is not None or not self._agree_on_units():
            return
        reading = self._reading(Pass(seed_from_state()), None)
        (first, _), (again, rest) = (probe(copy_of(self._loader), reading) for _ in range(2))
        is_repeatable = bool(first and again) and first[0].checksums == again[0].checksums
        if all(self._comm.all_gather_object(comparison.LABEL, is_repeatable)):
            is_alike = self._starts_alike(again)
            self._decide(comparison.read_start(again, rest) if is_alike else None)
        elif not is_repeatable:
            self._borrowed = first + again

    def compare(self, current: Pass) -> None:
        """Decide the split, if that is still open, from the start of this pass. Every worker must call it."""
        if self.split is not None or self._comm.job.is_detached:
            return
        reading, twin = self._reading(current, None), copy_of(self._loader)
        self._units, self._is_open = Units(self._loader, reading), True
        first = list(itertools.islice(self._units, 1))
        self._ahead.extend(first)
        if not self._starts_alike(first):
            hugging_face.check_seeded(self._loader, self._comm)
            self._decide(None)
            return
        # The comparison goes on in a copy, if that is seen to be independent, so that the stream keeps its place.
        again, rest = probe(twin, reading)
        if again and again[0].checksums == first[0].checksums:
            self._decide(comparison.read_start(again, rest))
        else:
            self._ahead = deque(comparison.read_start(first + again, self._units))
            self._first_checksums = first[0].checksums
            self._decide(list(self._ahead))
        if self.split == BY_SHARDS:
            self.close()

    def open(self, current: Pass) -> Iterator[Batch]:
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            self.compare(current)
        split = (self.split or OWN) if loaded is None else loaded["split"]
        if loaded is not None or not self._is_open:
            unused = list(self._ahead) if loaded is None and self._first_checksums is not None else []
            self._first_checksums = self._first_checksums if unused else None
            self._ahead.clear()
            self._start(current, split)
            self._carry_over(unused)
        assert self._units is not None
        self._is_open, self._count = False, 0
        self._passes[current.number] += 1
        if loaded is not None and loaded["count"]:
            self._catch_up(self._units, loaded)
        elif self._has_own_seed is None and split != IN_TURN and self._random.is_on:
            self._choose_seed(current, split)
        return self._in_turn(self._units, current) if split == IN_TURN else self._all(self._units)

    def first_batch(self) -> Batch | None:
        """Return the stream's first batch, whichever share it belongs to. It needs no other worker."""
        loader = (
            altered(self._loader, persistent_workers=False) if isinstance(self._loader, DataLoader) else self._loader
        )
        return next((Batch(data, 0) for data in loader), None)

    def state(self, is_loader_saved: bool) -> dict[str, Any]:
        """Return the split and the place in the pass. With ``is_loader_saved``, a resume need not read up to it."""
        random = self._units.random_state() if is_loader_saved and self._units is not None else None
        return self._loaded or self.state_at(0) | {"count": self._count, "random": random}

    def decision(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "by_sample": self._by_sample,
            "name": self._name,
            "seed": self._seed,
            "has_own_seed": self._has_own_seed,
        }

    def adopt(self, decision: dict[str, Any]) -> None:
        """Use the ``decision`` of another worker or of a checkpoint."""
        self._seed, self._has_own_seed = decision["seed"], decision["has_own_seed"]
        # A worker that resumes alone has to count the stream in the units of those that shared it.
        if decision["split"] is not None and (self.split != OWN or (self._is_alone and decision["split"] == IN_TURN)):
            self.split, self._by_sample, self._name = decision["split"], decision["by_sample"], decision["name"]

    def load(self, state: dict[str, Any] | None) -> None:
        """Make the next pass continue from ``state``. None stands for a checkpoint of a pass that was not split."""
        if state is not None:
            self.adopt(state)
        state = state or self.decision() | {"split": OWN, "count": 0, "random": None}
        self._loaded = state if state["split"] else None

    def state_at(self, position: int) -> dict[str, Any]:
        """Return a ``state`` from which any share goes on at this step, by reading up to it."""
        count = self._origin.used_at(position, self._units_per_step)
        place = {"count": count, "random": None, "length": self._length}
        return self.decision() | place | self._origin.state(self._units_per_step)

    def count_from(self, state: dict[str, Any] | None, position: int) -> None:
        """Record that ``state`` belongs to step ``position``. None means that the pass starts from the beginning."""
        self._origin, self._length = Origin.of(state or {}), (state or {}).get("length")
        if state is not None and state.get("origin", [None])[-1] != self._units_per_step:
            self._origin = self._origin.moved(position, state["count"])

    def renumber(self, steps: int) -> dict[str, Any]:
        """Add ``steps`` to the numbers of this pass's steps, and return the entries of ``state`` that this changes."""
        self._origin = self._origin._replace(step=self._origin.step + steps)
        return self._origin.state(self._units_per_step)

    @property
    def _units_per_step(self) -> int:
        return sum(self._shares()[1]) if self.split == IN_TURN else 1

    @property
    def starts_at_top(self) -> bool:
        return not (self._loaded and self._loaded["count"])

    def close(self) -> None:
        """End the pass and the loader's processes. Another pass can still be opened."""
        self._units, self._is_open = None, False
        self._ahead.clear()
        self._stop_processes()

    @property
    def _drops_last(self) -> bool:
        return bool(getattr(self._loader, "drop_last", False))

    def _agree_on_units(self) -> bool:
        """Agree on whether to read samples or batches, and return whether the stream has a length on all workers.

        Single samples can be dealt as an indexed data set's are, but cost more to pass from a loader's processes.
        """
        loader, comm = self._loader, self._comm
        can = self._batch_size is not None and yields_what_it_collates(loader) and not is_stateful(loader)
        own = self.batch_size, can, can and not loader.num_workers and not loader.pin_memory, length_of(loader)
        reports = comm.all_gather_object(comparison.LABEL, (*own, self.shares.own))
        sizes, able, cheap, lengths, owned = zip(*reports, strict=True)
        self.sizes = sizes_by_share(sizes, owned, self.shares.count)
        self._by_sample = all(cheap) or (all(able) and (len(set(sizes)) > 1 or comm.job.founding.most_hosts > 0))
        return None not in lengths

    def _starts_alike(self, first: list[Unit]) -> bool:
        is_alike = comparison.start_alike(first, self._comm)
        return is_alike and not (self._comm.place.data_size == 1 and self.differs_from_lost())

    def _decide(self, start: list[Unit] | None) -> None:
        """Choose the split from the stream's first units. ``start`` is None if the workers' first samples differ."""
        if start is None:
            self.split = OWN
        else:
            self.split, self._name = comparison.decide(
                self._loader, start, self._comm, self._by_sample, self.shares.count
            )
        if self.split != OWN and self._comm.rank == 0:
            how = "by its shards" if self.split == BY_SHARDS else "in turns"
            log.info(f"A loader's stream is the same on all workers, so they share it out {how}.")

    def _reading(self, current: Pass, split: str | None) -> Reading:
        if self._loader is not self._users_loader:  # Lightning sets it after the set-up.
            self._loader.worker_init_fn = self._users_loader.worker_init_fn
        self._seed = current.seed if self._seed is None else self._seed
        seed, is_own = derive(self._seed, current.number), bool(self._has_own_seed) and split in (OWN, BY_SHARDS)
        return Reading(
            seed=self._random.own_seed(seed) if is_own else seed,
            collate_seed=self._random.own_seed(seed, "collate") if self._random.is_on else None,
            by_sample=self._by_sample and (split in (None, IN_TURN) or self._first_checksums is not None),
            with_checksums=split in (None, IN_TURN)
            or self._first_checksums is not None
            or (self._has_own_seed is None and self._random.is_on),
            is_seed_shared=not is_own,
            first_step=current.first_step,
        )

    def _start(self, current: Pass, split: str) -> None:
        dataset = None
        if split == BY_SHARDS:
            self._stop_processes()
            rank, sizes = self._shares()
            dataset = hugging_face.shards_for(self._loader.dataset, rank, len(sizes))
        self._units = Units(self._loader, self._reading(current, split), dataset)

    def _stop_processes(self) -> None:
        if self._loader is not self._users_loader:
            self._loader._iterator = None

    def _catch_up(self, units: Units, loaded: dict[str, Any]) -> None:
        self._count = loaded["count"]
        if loaded["random"] is not None:
            units.load_random_state(loaded["random"])
        else:
            owed = set(Origin.of(loaded).owed_at(self._count))
            earlier = enumerate(itertools.islice(units, self._count + len(owed)))
            self._ahead.extend(unit for place, unit in earlier if place in owed)

    def _choose_seed(self, current: Pass, split: str) -> None:
        """Give the stream a seed per worker, unless its random numbers may choose samples and so shard it."""
        assert self._units is not None
        self._ahead.extend(itertools.islice(self._units, 0 if self._ahead else 1))
        reading, self._has_own_seed = self._reading(current, split), False
        if not self._ahead or not self._ahead[0].has_drawn:
            return
        self._has_own_seed, start = comparison.is_only_augmented(self._loader, reading)
        if self._has_own_seed and (split == BY_SHARDS or start == self._ahead[0].checksums[0]):
            self.close()  # It starts again where it did, so nothing is lost.
            self._start(current, split)

    def _take(self, units: Units, count: int) -> list[Unit]:
        taken = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        taken += itertools.islice(units, count - len(taken))
        if len(taken) < count and self._borrowed:
            borrowed, self._borrowed = self._borrowed, []
            if units.count < (length_of(self._loader.dataset if units.by_sample else self._loader) or 0):
                self._ahead.extend(borrowed)
                taken += self._take(units, count - len(taken))
        return taken

    def _carry_over(self, unused: list[Unit]) -> None:
        """Keep what a pass that ended early had read for the comparison, unless the stream has started again."""
        assert self._units is not None
        if unused:
            first = list(itertools.islice(self._units, 1))
            is_restart = bool(first) and first[0].checksums == self._first_checksums
            self._ahead.extend(first if is_restart else unused + first)

    def _all(self, units: Units) -> Iterator[Batch]:
        count = self.batch_size if units.by_sample else 1
        while (taken := self._take(units, count)) and (len(taken) == count or not self._drops_last):
            self._count += 1
            yield self._batch(taken, units, self._count - 1)

    def _in_turn(self, units: Units, current: Pass) -> Iterator[Batch]:
        checked, digest, (_, sizes) = self._count, 0, self._shares()
        for step in itertools.count(1):
            position = self._origin.step_at(self._count, sum(sizes))
            taken = self._take(units, sum(sizes))
            self._count += len(taken)
            digest, is_full = (
                zlib.crc32(repr([unit.checksums for unit in taken]).encode(), digest),
                len(taken) == sum(sizes),
            )
            if (step % _STEPS_PER_CHECK == 0 or not is_full) and not self._is_twin:
                place = f"{self._name}/{current.number}/{self._passes[current.number]}/{checked}/{step}/{sum(sizes)}"
                comparison.check_still_same(self._comm, place, digest)
                checked, digest = self._count, 0
            if not is_full and self._length is None:
                self._length = self._count
            tail = Tail.EVEN if is_full else current.tail()
            turn = partial(self._turn, taken if is_full or not self._drops_last else [], units, self._count, tail)
            if self.recent is not None:
                self.recent[position] = turn
            batch = turn(self.shares.own or 0, *self._part)  # It changes when the job grows.
            self.owes_first_step = step == 1 and bool(taken) and batch is None and not self._drops_last
            if batch is not None:
                yield batch
            if not is_full:
                return

    def _turn(
        self, taken: list[Unit], units: Units, count: int, tail: Tail, share: int, part: int, parts: int
    ) -> Batch | None:
        own = places(len(taken), self._shares()[1], share, tail)[part::parts]
        return self._batch([taken[place] for place in own], units, count) if own else None

    def _batch(self, taken: list[Unit], units: Units, step: int) -> Batch:
        if not units.by_sample:
            return Batch(taken[0].data, taken[0].size)
        with units.collating(step):
            return Batch(self._loader.collate_fn([unit.data for unit in taken]), len(taken))

    def _shares(self) -> tuple[int, tuple[int, ...]]:
        """Return the share that is read, and each share's units in a step."""
        size = min(self.sizes) if self._by_sample else 1
        is_sized = self._by_sample and len(self.sizes) == self.shares.count
        return self.shares.own or 0, self.sizes if is_sized else (size,) * self.shares.count
