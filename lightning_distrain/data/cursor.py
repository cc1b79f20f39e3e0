"""``Cursor``: reads this worker's own batches of one epoch, and can be saved and reopened at any of them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.data import place as places
from lightning_distrain.data import starts
from lightning_distrain.data.batch import Batch, Pass, copy_containers
from lightning_distrain.data.combination import Combine, combined_batches
from lightning_distrain.data.loader import is_stateful
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.data.votes import Votes
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import advance, derive, seed_from_state


class Cursor:
    """Opens the loaders when the first batch is asked for. A ``position`` is the number of the epoch's next step."""

    def __init__(
        self,
        data: TrainingData,
        readers: list[Reader],
        number: int,
        combine: Combine | None,
        votes: Votes,
        new_pass: Callable[[int], Pass],
    ) -> None:
        """``new_pass(first_step)`` describes a pass over the loaders that starts at that step."""
        self._data, self._readers, self._combine, self._votes, self._new_pass = data, readers, combine, votes, new_pass
        self._number, self._loader, is_single = number, readers[0].loader, len(readers) == 1
        self.shards, self.stream = (readers[0].shards, readers[0].stream) if is_single else (None, None)
        if self.stream is not None:
            self.stream.count_from(None, 0)
        # Several loaders may cycle, and their own states do not say where in the combination they were.
        self._stateful = self._loader if is_stateful(self._loader) and is_single and self.shards is None else None
        self.seed: int | None = None
        self.first_position = 0
        self.resumed: dict[str, Any] | None = None
        """The saved place at which the loaders are yet to be opened."""
        self.next: Batch | None = None
        self.has_fetched = False
        """Whether ``next`` holds the next batch, or None for the end."""
        self._offset = self._taken = 0
        self._owed: list[int] = []
        self._exhausted = self._is_recalling = False
        self._batches: Iterator[Batch] | None = None
        self._last: Batch | None = None
        self._before_lookahead: dict[str, Any] | None = None
        self._random_at_start: dict[str, Any] | None = None

    @property
    def is_exhausted(self) -> bool:
        return self._exhausted if self.resumed is None else bool(self.resumed["exhausted"])

    def has_batch(self) -> bool:
        if not self.has_fetched:
            self.next, self.has_fetched = self._fetch(), True
        return self.next is not None

    def look_ahead(self, position: int) -> None:
        """Fetch the next batch, but keep the saved place before it until it is taken."""
        if not self.has_fetched:
            before = self._loaders_place(position) | {"random_at_next": random_state.capture()}
            self._before_lookahead = before if self.has_batch() else None

    def take(self) -> Batch:
        assert self.next is not None
        batch, self.next, self.has_fetched, self._before_lookahead = self.next, None, False, None
        self._last = Batch(copy_containers(batch.data), 0)
        self._taken += 1
        return batch

    def stand_in(self) -> Any:
        """Return the batch that was taken last, or else the loaders' first."""
        if self._last is None:
            saved, firsts = self._loader_state(), [reader.first_batch() for reader in self._readers]
            if saved is not None and self._stateful is not None:
                self._stateful.load_state_dict(saved)
            if None in firsts:
                raise ConfigurationError(
                    f"Worker {self._data.comm.rank}'s training loader gives no batch at all, while others have data. "
                    "Every worker needs at least one."
                )
            parts: list[Any] = [[each.data] for each in firsts if each is not None]
            self._last = Batch(parts[0][0] if self._combine is None else next(self._combine(parts)), 0)
        return self._last.data

    def close(self) -> None:
        self._batches, self.next, self._last, self.has_fetched = iter(()), None, None, False
        self._reset_samplers()

    def rest(self, shards: ShardSampler, position: int) -> tuple[int, list[int]]:
        """Return the ``offset`` and ``owed`` with which ``shards`` would go on from ``position``."""
        return shards.rest(self._offset, self._owed, position - self.first_position)

    def state(self, position: int) -> dict[str, Any]:
        if self.resumed is not None:
            return self.resumed
        items, owed = (None, self._owed) if self.shards is None else self.rest(self.shards, position)
        shares, comm = self._readers[0].shares, self._data.comm
        return (self._before_lookahead or self._loaders_place(position)) | {
            "position": position,
            "batch_sharers": comm.layout.batch_sharers,
            "share": shares.own,
            "shares": shares.count,
            "items": items,
            "owed": owed,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "random_at_start": self._random_at_start,
            "seed": self.seed,
            "orders": None if comm.rank else places.orders_of(self._readers),
        }

    def resume_by_index(self, state: dict[str, Any]) -> None:
        """Continue from a place in our sampler's order."""
        self.resumed, self.seed = state, state.get("seed")
        self.first_position, self._offset, self._owed = state["position"], state["items"], state["owed"]

    def change_share(self, position: int) -> None:
        """Go on at this step with the share that the reader has now. What was read ahead is dropped."""
        if self.stream is not None:
            if self.has_fetched and (turn := (self.stream.recent or {}).get(position)) is not None:
                self.next = turn(self.stream.shares.own or 0, 0, 1)
        elif self.shards is not None and self._batches is not None:
            self.resume_by_index(self.state(position) | {"exhausted": False})
            self.next, self.has_fetched, self._before_lookahead = None, False, None
            self.shards.is_same_pass = True

    def resume_by_reading(self, state: dict[str, Any]) -> None:
        """Continue from a place that the loader restores itself, or to which it is read again."""
        self.resumed, self.seed, self._taken = state, state.get("seed"), state["taken"]
        if self.stream is not None and state.get("streams"):
            self.stream.count_from(state["streams"][0], state["position"])
        if self._stateful is not None and state["loader"] is not None:
            self._stateful.load_state_dict(state["loader"])

    def renumber(self, position: int, new: int) -> None:
        """Call the resumed place, which is at step ``position``, step ``new``."""
        self.first_position = new
        if self.stream is not None and self.resumed is not None and places.is_shared_stream(self.resumed):
            streams = [self.resumed["streams"][0] | self.stream.renumber(new - position)]
            self.resumed = self.resumed | {"position": new, "streams": streams}

    def join(self, is_open: bool) -> None:
        """Finish a joiner's resume. If the others have not opened their loaders yet, it starts afresh as they will."""
        if self.resumed is not None:
            self.resumed = self.resumed | {"is_for_joiner": False} if is_open else None
            if not is_open:
                self._reset_samplers()

    def follow(self, state: dict[str, Any]) -> None:
        """Start after the epoch that ended with ``state``."""
        if self._stateful is not None and state["loader"] is not None and state["exhausted"]:
            self._stateful.load_state_dict(state["loader"])

    def _fetch(self) -> Batch | None:
        resumed, self.resumed = self.resumed, None
        with self._data.comm.instruments.stopwatch.timing(Phase.DATA), ExitStack() as stack:
            if resumed is not None or self._batches is None:
                # Reset them only afterwards: a loader without processes may not read its sampler until the first batch.
                stack.callback(self._reset_samplers)
            if resumed is not None:
                stack.callback(setattr, self, "_is_recalling", False)
                self._batches = self._reopen(resumed)
                self._is_recalling = resumed.get("is_fetched", False)  # The others have voted on this batch too.
                if resumed["random_at_next"] is not None:
                    stack.enter_context(random_state.preserved())
                    random_state.restore(resumed["random_at_next"])
            elif self._batches is None:
                self._batches = self._open(first_step=0)
            batch = next(self._batches, None)
        self._exhausted = batch is None
        return batch

    def _open(self, first_step: int) -> Iterator[Batch]:
        self._random_at_start, random = random_state.capture(), self._data.random
        if self.seed is None:
            self.seed = derive(seed_from_state(), self._number, self._data.model.common_updates())
        current = self._new_pass(first_step)
        # Loaders differ in how many seeds they draw, as a stateful one does after a resume, so count exactly one draw.
        draws_once = random.is_on or self._stateful is not None
        with random_state.preserved() if draws_once else nullcontext():
            if self._combine is None:
                batches = self._readers[0].open(current)
            else:
                batches = combined_batches(self._readers, self._combine, current, self._vote, random.is_independent)
        if self._stateful is not None or (draws_once and getattr(self._loader, "generator", None) is None):
            advance()
        return batches

    def _reopen(self, state: dict[str, Any]) -> Iterator[Batch]:
        """Reopen the loader at a saved place: by index with our sampler, else by its own state, else by reading."""
        first_step, skipped = 0, state["taken"]
        if places.is_unopened(state):
            self._reset_samplers()
            return self._open(first_step)
        if self.shards is not None and state["items"] is not None:
            self.shards.offset, self.shards.owed = self._offset, self._owed
            first_step, skipped = self.first_position, 0
        elif state.get("streams") and self.stream is not None:
            first_step, skipped = skipped * (state["loader"] is not None), 0
        elif self._stateful is not None and state["loader"] is not None:
            first_step, skipped = skipped, 0
        if state["exhausted"]:
            return iter(())
        if self.stream is not None:
            self.stream.load((state.get("streams") or [None])[0])
        with random_state.preserved():
            if state["random_at_start"] is not None:
                random_state.restore(state["random_at_start"])
            if state.get("share", 0) is None and self._combine is None:
                self.seed = starts.take_over_start(self._readers[0], self._number) or self.seed
            batches, self._is_recalling = self._open(first_step), bool(state.get("votes"))
            for batch in itertools.islice(batches, skipped):
                self._last = batch
        return batches

    def _vote(self, subject: str, step: int, has_batch: bool) -> bool:
        return (self._votes.recall if self._is_recalling else self._votes.ask)(subject, step, has_batch)

    def _reset_samplers(self) -> None:
        for shards in (each.shards for each in self._readers if each.shards is not None):
            shards.offset, shards.owed, shards.is_same_pass = 0, [], False

    def _loaders_place(self, position: int) -> dict[str, Any]:
        saved = self._loader_state()
        if self._batches is None:  # Until a stream is opened, its own count is that of the pass before.
            streams = places.streams_at(self._readers, position)
        else:
            streams = places.streams_of(self._readers, saved is not None)
        return {"loader": saved, "streams": streams, "random_at_next": None}

    def _loader_state(self) -> Any:
        if self._stateful is None or self._batches is None or (self.stream is not None and self.stream.is_ahead):
            return None
        with random_state.preserved():
            return copy.deepcopy(self._stateful.state_dict())
