"""Has the present workers train on the batches of lost ones, as further micro-batches of the same step.

All workers take the same number of extra batches, in rounds. One that has none in a round gets a stand-in.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.batch import Batch
from lightning_distrain.data.ledger import Item, Ledger
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.shares import own_reader_id, reader_ids
from lightning_distrain.rng import random_state

Opener = Callable[[Item], Iterator[Batch]]
"""A function that returns the batches of an item's share and part, from its position on."""


class CatchUp:
    """Assigns and reads the extra batches of one epoch. Every worker must make the same calls."""

    def __init__(
        self, comm: Communicator, readers: list[Reader], can_read: Callable[[int], bool], opener: Opener
    ) -> None:
        self.ledger = Ledger(self._parts_of)
        self.is_running = False
        """Whether the next draw is an extra batch."""
        self.is_flushing = self.is_closed = False
        self.draws = 0
        """The number of batches drawn since the optimizer was last called."""
        self._comm, self._readers, self._can_read, self._opener = comm, readers, can_read, opener
        self._stream = readers[0].stream if len(readers) == 1 else None
        if self._stream is not None:
            self._stream.recent = {}
        self.padding = 0
        """The number of batches that the loop will still draw before it next calls the optimizer."""
        self._able: dict[int, list[str]] = {}
        """For each share without an owner, the workers that can read it."""
        self._able_among: list[str] | None = None
        self._cursors: dict[tuple[int, int, int], _Cursor] = {}
        self._random_at_draw: dict[str, Any] | None = None

    @property
    def owes(self) -> bool:
        if self._comm.job.members is not None:
            self.ledger.keep_only(reader_ids(self._comm))
        return bool(self.ledger.owed)

    def note_draw(self, position: int, is_followed: bool, trained: Collection[int] = ()) -> None:
        """Record that all workers drew a batch. Unless ``is_followed``, keep no record, as the loop reads ahead.

        The shares in ``trained`` had this step's batch before a resume, so it cannot become owed.
        """
        self.ledger.note_step(position, self._owners(), trained)
        self._random_at_draw = random_state.capture(self._comm.device)
        self.draws += 1
        recent = {} if self._stream is None else self._stream.recent or {}
        first = self.ledger.first_open if recent else None
        for earlier in [each for each in recent if first is not None and each < first]:
            del recent[earlier]
        if not is_followed:
            self.ledger.load(Ledger().state())

    def note_shared(self, is_applied: bool) -> None:
        """Record that what the present workers have trained on has reached all of them."""
        self.ledger.keep_only(reader_ids(self._comm))
        self.ledger.note_shared()
        if is_applied:
            self.ledger.note_applied()

    def end_window(self, begins: bool) -> None:
        """Record a call of the optimizer. With ``begins``, start an equally long window of extra batches."""
        if begins:
            self.is_running, self.padding = self.owes, self.draws
        else:
            self.ledger.note_applied()
        self.draws = 0

    def flush(self) -> None:
        """Make the next draws the owed batches. At an epoch's end, they go into the next epoch's first step."""
        self.is_running, self.padding = self.owes, 0
        self.is_flushing |= self.is_running

    def rewind_random(self) -> None:
        """Restore the random state of this worker's last own draw, so that an extra batch ends in the same state."""
        if self.is_running and self._random_at_draw is not None:
            random_state.restore(self._random_at_draw, self._comm.device)

    def lost_shares(self) -> list[int]:
        return [share for share, owner in enumerate(self._owners()) if owner is None]

    def unreadable(self) -> list[int]:
        """Return the owed shares that no present worker can read."""
        self._find_able()
        return sorted({item.share for item in self.ledger.owed if self._able.get(item.share) == []})

    def has_batch(self, position: int) -> bool:
        """Return whether a lost share may have a batch for this worker at this step. Call ``prepare_vote`` first."""
        own = own_reader_id(self._comm)
        items = [Item(share, position, 0, self._parts_of(share)) for share in self._able]
        return any(
            not self._able[item.share] or (self._holder_of(item) == own and self._batch(item) is not None)
            for item in items
        )

    def prepare_vote(self) -> None:
        self._find_able()

    def draw(self) -> tuple[Item | None, Batch | None]:
        """Return this worker's batch of the next round, if it has one."""
        self._find_able()
        self.rewind_random()
        self._random_at_draw = self._random_at_draw or random_state.capture(self._comm.device)
        is_padding = self.padding > self.ledger.rounds(self._holder_of)
        self.padding, self.draws = max(0, self.padding - 1), self.draws + 1
        item = None if is_padding else self.ledger.next_round(self._holder_of).get(own_reader_id(self._comm))
        self.is_running = bool(self.ledger.owed)
        return item, None if item is None else self._batch(item)

    def forget_shares(self) -> None:
        """Drop what is known of the shares, because the data has been dealt anew."""
        self._able_among, self._able, self._cursors = None, {}, {}

    def state(self) -> dict[str, Any]:
        return self.ledger.state() | {"is_running": self.is_running, "padding": self.padding, "draws": self.draws}

    def state_of_all(self, has_gradients: bool) -> dict[str, Any]:
        """Return the ``state`` for a checkpoint of all workers. With ``has_gradients``, it has the present ones'."""
        ledger = Ledger(self._parts_of)  # A copy, as one worker may ask alone.
        ledger.load(self.ledger.state())
        readers = reader_ids(self._comm)
        ledger.keep_only(readers if has_gradients else ())
        state = self.state() | ledger.state()
        return state | {"unshared": {}, "held": [state["unshared"].get(each, []) for each in readers]}

    def load(self, state: dict[str, Any], has_same_workers: bool) -> None:
        """Load a ``state``. If the workers have changed, unapplied batches become owed, and their step is redone."""
        self.ledger.load(state)
        self.is_running, self.padding, self.draws = state["is_running"], state["padding"], state["draws"]
        if not has_same_workers:
            self.ledger.owe_all()
        if not has_same_workers and state["unshared"]:
            self.is_running, self.padding, self.draws = True, self.draws, 0

    def note_held(self, held: list[list[list[int]]]) -> None:
        """Record each saved worker's batches whose gradients were loaded. Worker 0 has all if the number differs."""
        readers = reader_ids(self._comm)
        for rank, items in enumerate(held):
            self.ledger.note_held(readers[rank if len(held) == len(readers) else 0], items)

    def close(self) -> None:
        self.is_closed = True
        self._cursors.clear()
        if self._stream is not None:
            self._stream.recent = None

    def _owners(self) -> list[str | None]:
        return self._readers[0].shares.owners(self._comm)

    def _parts_of(self, share: int) -> int:
        reader = self._readers[0]
        sizes = reader.sizes if len(self._readers) == 1 else None
        return 1 if sizes is None else -(-sizes[share] // min(reader.founders_sizes or sizes))

    def _fits(self, share: int) -> bool:
        """Return whether the share's batches fit this worker. Those of several loaders cannot be cut into parts."""
        sized = [(each.sizes, each.shares.own or 0) for each in self._readers if len(self._readers) > 1]
        return all(sizes is None or sizes[share] <= sizes[own] for sizes, own in sized)

    def _find_able(self) -> None:
        comm, sharers = self._comm, self._comm.layout.batch_sharers
        while (members := comm.job.members) != self._able_among:
            self._able_among, self._able = members, {}
            if orphans := self.lost_shares():
                own = [share for share in orphans if self._fits(share) and self._can_read(share)]
                reports = comm.all_gather_object("the takeover of lost workers' data", own)
                groups = [reports[first : first + sharers] for first in range(0, len(reports), sharers)]
                by_reader = list(zip(reader_ids(comm), groups, strict=True))
                self._able = {
                    share: [reader for reader, group in by_reader if all(share in each for each in group)]
                    for share in orphans
                }
            self._cursors = {key: each for key, each in self._cursors.items() if key[0] in self._able}
        self.ledger.keep_only(reader_ids(comm))

    def _holder_of(self, item: Item) -> str:
        """Return the worker that must train on the item. Worker 0 comes first, as it logs the step's values."""
        if (able := self._able.get(item.share)) is None:
            return self._owners()[item.share] or ""
        earlier = sum(self._parts_of(share) for share in self._able if share < item.share)
        return able[(earlier + item.part) % len(able)]

    def _batch(self, item: Item) -> Batch | None:
        if self._stream is not None and item.position in (self._stream.recent or ()):
            assert self._stream.recent is not None
            return self._stream.recent[item.position](item.share, item.part, item.parts)
        if self._stream is not None and self._stream.recent and item.position > max(self._stream.recent):
            return None  # This worker has read to the end.
        key = item.share, item.part, item.parts
        first = min([item.position, *(each.position for each in self.ledger.owed if each.share == item.share)])
        with random_state.preserved():
            if key not in self._cursors or self._cursors[key].first > first:
                self._cursors[key] = _Cursor(self._opener(item._replace(position=first)), first)
            return self._cursors[key].at(item.position, keep_from=first)


class _Cursor:
    """Reads a share forwards, and keeps the batches that may be asked for again."""

    def __init__(self, batches: Iterator[Batch], position: int) -> None:
        self.first = self._next = position
        self._batches = batches
        self._kept: dict[int, Batch | None] = {}

    def at(self, position: int, keep_from: int) -> Batch | None:
        self.first = keep_from
        self._kept = {each: batch for each, batch in self._kept.items() if each >= keep_from}
        while self._next <= position:
            batch, self._next = next(self._batches, None), self._next + 1
            if self._next > keep_from:
                self._kept[self._next - 1] = batch
        return self._kept[position]
