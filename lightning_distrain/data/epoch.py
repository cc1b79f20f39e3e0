"""One pass over the training data, in which every worker takes the same number of steps.

A worker that runs out of data first repeats a batch as a stand-in with weight 0. So the user's step, with all of its
collectives, optimizers and schedulers, still runs everywhere, and no sample counts twice.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.data import place as places
from lightning_distrain.data import starts
from lightning_distrain.data.batch import Batch, Pass, copy_containers
from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.data.combination import Combine, combined_batches
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.ledger import Item
from lightning_distrain.data.loader import batch_size_of_loader, has_exact_length, is_stateful, length_of
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.stream_comparison import IN_TURN
from lightning_distrain.data.tail import choose_tail
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.data.votes import Votes
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import advance, derive, seed_from_state


class Epoch:
    """Draws an epoch's batches from one loader, or from several whose batches ``combine`` merges."""

    def __init__(
        self,
        data: TrainingData,
        readers: list[Reader],
        number: int,
        steps: int | None = None,
        combine: Combine | None = None,
        is_training: bool = True,
    ) -> None:
        """Set up an epoch of ``steps`` steps. Without a reliable length, the workers vote before each step."""
        self.position = 0
        self.reads_ahead = False
        """Whether the loop draws a batch before it has trained on the last, so that it cannot be given a stand-in."""
        self._data, self._comm = data, data.comm
        self._readers, self._number, self._combine, self._is_training = readers, number, combine, is_training
        self._loader, is_single = readers[0].loader, len(readers) == 1
        self._shards, self._stream = (readers[0].shards, readers[0].stream) if is_single else (None, None)
        if self._stream is not None:
            self._stream.count_from(None, 0)
        self.others = [OtherShares(each, self._pass) for each in readers]
        self.catch_up: CatchUp | None = None
        """Takes over lost workers' batches. None except in training of an elastic job that is not asynchronous."""
        if is_training and self._comm.job.is_elastic and not data.model.is_asynchronous:
            self.catch_up = CatchUp(self._comm, readers, self._can_read, self._open_share)
        self._votes, self._is_recalling = Votes(data), False
        self._counted = (
            self._shards is not None and has_exact_length(self._loader) and length_of(self._loader) is not None
        )
        self._steps = self._shards.steps() if self._shards is not None and self._counted else steps
        # Several loaders may cycle, and their own states do not say where in the combination they were.
        self._stateful = self._loader if is_stateful(self._loader) and is_single and self._shards is None else None
        self._exhausted = False
        self._offset = 0
        self._owed: list[int] = []
        self._first_position = 0
        self._taken = 0
        self._batches: Iterator[Batch] | None = None
        self._next: Batch | None = None
        self._has_fetched = False
        """Whether ``_next`` holds the next batch, or None for the end."""
        self._last: Batch | None = None
        self._tail: Tail | None = None
        self._seed: int | None = None
        self._agreed_more: bool | None = None
        self._before_lookahead: dict[str, Any] | None = None
        self._random_at_start: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None

    @property
    def is_resumed(self) -> bool:
        return self._resumed is not None

    @property
    def owes_first_step(self) -> bool:
        """Whether nothing has been drawn yet, and other workers are known to have a batch."""
        return self.position == self._first_position and self._steps is not None and self.position < self._steps

    @property
    def is_catching_up(self) -> bool:
        """Whether the next draw is a lost worker's batch, for the step that is under way."""
        return self.catch_up is not None and self.catch_up.is_running

    def place(self, is_for_joiner: bool) -> dict[str, Any]:
        """Return a state from which any worker can continue just before the next draw. It needs no other worker."""
        own: dict[str, Any] = {
            "orders": places.orders_of(self._readers),
            "catch_up": self.catch_up and self.catch_up.state(),
        }
        if self._data.model.steps_alone and not is_for_joiner:  # Its weights already include its batches.
            del own["catch_up"]
        elif not is_for_joiner and own["catch_up"] and own["catch_up"]["unapplied"]:  # Makes a resume redo the step.
            own["catch_up"]["unshared"].setdefault("exchanged", [])
        more = {"steps": self._steps, "agreed_more": self._agreed_more, "is_for_joiner": is_for_joiner}
        more["is_fetched"] = is_for_joiner and self._has_fetched
        if more["is_fetched"] and self.position == 0 and self._agreed_more is None:
            more["agreed_more"] = True  # The others have begun the first step without a vote.
        return places.for_any_share(self.state()) | own | more

    def has_own_batch(self) -> bool:
        if not self._has_fetched:
            self._next, self._has_fetched = self._fetch(), True
        return self._next is not None

    def tail(self) -> Tail:
        """Return how to deal the last step if it is short. The first answer holds for the whole epoch."""
        if self._tail is None:
            self._tail = choose_tail(self._data, self, self.reads_ahead) if self._is_training else Tail.EVEN
        return self._tail

    def has_more(self, lookahead: bool = False) -> bool:
        """Return whether any worker has another batch. Pass ``lookahead`` if a checkpoint may come before its draw."""
        if self._steps is not None:
            return self.position < self._steps
        if self._agreed_more is None:
            if lookahead and not self._has_fetched:
                before = self._loaders_place() | {"random_at_next": random_state.capture()}
                self._before_lookahead = before if self.has_own_batch() else None
            self._agreed_more = self._vote_on_next_step()
        return self._agreed_more

    def draw(self) -> Any:
        if self not in self._data.epochs:
            self._data.epochs[self] = self.catch_up
            self._data.loader_workers = getattr(self._loader, "num_workers", 0)
            if self.catch_up is not None:
                self._data.plan.note_training(self._readers)
        if self.catch_up is not None and self.catch_up.is_running:
            item, batch = self.catch_up.draw()
            return self._announce(batch or Batch(copy_containers(self.stand_in()), 0), item)
        batch = self._take() if self.has_own_batch() else Batch(copy_containers(self.stand_in()), 0)
        if self.catch_up is not None:
            self.catch_up.note_draw(self.position, is_followed=not self.reads_ahead)
        if self.reads_ahead:
            # The loss that comes next is an earlier batch's, and only an epoch's last batch is short.
            batch = Batch(batch.data, batch_size_of_loader(self._loader))
        self.position += 1
        self._agreed_more = self._before_lookahead = None
        return self._announce(batch)

    def close(self) -> None:
        """End the epoch and release its batches. Its state can still be saved."""
        self._data.weights.note_epoch_end(self)
        self._data.epochs.pop(self, None)
        self._batches, self._next, self._last, self._has_fetched = iter(()), None, None, False
        self._reset_samplers()
        self._data.random.batch_share = None
        if self.catch_up is not None:
            self.catch_up.close()

    def state(self) -> dict[str, Any]:
        """Return this worker's place in the epoch. The "loader" entry is also needed after the epoch's end."""
        if self._resumed is not None:
            return self._resumed | self._owing()
        items, owed, shares = None, self._owed, self._readers[0].shares
        if self._shards is not None:
            items, owed = self._shards.rest(self._offset, owed, self.position - self._first_position)
        own = {
            "position": self.position,
            "batch_sharers": self._comm.layout.batch_sharers,
            "share": shares.own,
            "shares": shares.count,
            "items": items,
            "owed": owed,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "random_at_start": self._random_at_start,
            "seed": self._seed,
            "orders": None if self._comm.rank else places.orders_of(self._readers),
        }
        return (self._before_lookahead or self._loaders_place()) | own | self._owing()

    def resume(self, states: list[dict[str, Any]]) -> None:
        """Continue from all workers' ``state``, or from one ``place``. With other shares, the rest is divided anew."""
        first, is_joining = states[0], states[0].get("is_for_joiner", False)
        for reader, report in zip(self._readers, first["reports"] if is_joining else (), strict=False):
            reader.adopt(report)
        own = places.own_of(states, self._readers)
        state = own or first
        places.restore(self._readers, state, first, is_same_pass=True)
        goes_on_owing = self._resume_owing(first, is_joining, is_alike=own is not None)
        if self._shards is not None and state["items"] is not None:
            self._offset, self._owed = min(each["items"] for each in states), list(state["owed"])
            if first.get("catch_up") and not goes_on_owing:
                self._offset, self._owed = places.owed_samples(first, length_of(self._shards.source) or 2**62)
            self.position = state["position"]
            if self._counted and not is_joining and not self.is_catching_up:
                self.position = max(0, self._shards.steps() - self._shards.steps(self._offset))
            self._first_position, shares = self.position, self._readers[0].shares
            self._resumed = state | {"position": self.position, "items": self._offset, "owed": self._owed}
            if own is None:
                self._resumed |= {"exhausted": False, "random_at_next": None, "shares": shares.count}
        elif own is not None or places.is_shared_stream(state):
            self.position, self._taken, self._resumed = state["position"], state["taken"], state
            if self._stream is not None and state.get("streams"):
                self._stream.count_from(state["streams"][0], self.position)
            if self._stateful is not None and state["loader"] is not None:
                self._stateful.load_state_dict(state["loader"])
        elif self._comm.rank == 0:
            log.warning(
                f"The checkpoint is from {len(states)} workers that sharded their data themselves, so its place in "
                f"the epoch means nothing to {self._comm.world_size}. The epoch starts again."
            )
        self._seed = None if self._resumed is None else self._resumed.get("seed")
        if is_joining:
            self._steps, self._agreed_more = first["steps"], first["agreed_more"]
        if self._resumed is not None and is_joining:
            is_open = first["seed"] is not None or self.position > 0
            self._resumed = self._resumed | {"is_for_joiner": False} if is_open else None
            if not is_open:
                self._reset_samplers()

    def follow(self, states: list[dict[str, Any]]) -> None:
        """Start after the epoch that ended with these ``states``, as a stream's state may outlast an epoch."""
        own = places.own_of(states, self._readers)
        places.restore(self._readers, own or states[0], states[0], is_same_pass=False)
        if own is not None and self._stateful is not None and own["loader"] is not None and own["exhausted"]:
            self._stateful.load_state_dict(own["loader"])

    def skip(self, steps: int) -> None:
        """Skip the first ``steps`` steps. A checkpoint of another strategy records only that number."""
        items = None if self._shards is None else steps * self._shards.items_per_step
        place: dict[str, Any] = {"position": steps, "items": items, "taken": steps, "streams": [], "orders": None}
        self.resume([self.state() | place | {"streams_at": [], "votes": None}])

    def move_to(self, position: int) -> None:
        """Set the step number of the resumed place, without changing which data comes next."""
        if self._steps is not None and self._counted:
            self._steps += position - self.position
        self.position = self._first_position = position

    def _announce(self, batch: Batch, item: Item | None = None) -> Any:
        data = self._data
        data.random.batch_share = None if item is None else item.share
        data.weights.note_batch(self, batch.size, batch.data)
        if not data.is_evaluating:
            data.model.before_batch()
        if self.catch_up is not None:
            data.on_draw(self.catch_up)
        return batch.data

    def _owing(self) -> dict[str, Any]:
        """Return the catch-up state. Unexchanged batches are not owed, as the checkpoint has their gradients."""
        if self.catch_up is None:
            return {"catch_up": None, "reports": [each.report() for each in self._readers if self._comm.job.is_elastic]}
        return {
            "catch_up": self.catch_up.state() | {"unshared": {}},
            "reports": [each.report() for each in self._readers],
            "streams_at": self._streams_at(),
            "votes": self._votes.state(),
            "tail": self._tail and self._tail.name,
        }

    def _resume_owing(self, first: dict[str, Any], is_joining: bool, is_alike: bool) -> bool:
        """Load the owed batches if the data is divided as it was when they were saved. Return True if loaded."""
        if first.get("votes"):
            self._votes.load(first["votes"] | ({} if is_joining else {"occasion": None}))
        if self.catch_up is None or not first.get("catch_up") or not is_alike:
            return False
        if [each["sizes"] for each in first["reports"]] != [each.report()["sizes"] for each in self._readers]:
            return False
        self.catch_up.load(first["catch_up"], has_same_workers=is_joining)
        return True

    def _vote_on_next_step(self) -> bool:
        job, catch_up = self._comm.job, None if self.reads_ahead else self.catch_up
        while True:
            has_batch = self.has_own_batch()
            if catch_up is not None:
                catch_up.prepare_vote()
                has_batch = has_batch or catch_up.has_batch(self.position)
            members, goes_on = job.members, self._votes.ask("", self.position, has_batch)
            if goes_on or catch_up is None or job.members == members:
                return goes_on

    def _vote(self, subject: str, step: int, has_batch: bool) -> bool:
        return (self._votes.recall if self._is_recalling else self._votes.ask)(subject, step, has_batch)

    def _pass(self, first_step: int = 0) -> Pass:
        return Pass(self._seed or 0, self._number, first_step, self._is_training, self.tail)

    def _can_read(self, share: int) -> bool:
        is_at_hand = self._stream is not None and self._stream.split == IN_TURN
        return is_at_hand or all(each.can_read(share) for each in self.others)

    def _open_share(self, item: Item) -> Iterator[Batch]:
        readers, seeds = zip(*(each.reader(item.share, (item.part, item.parts)) for each in self.others), strict=True)
        if self._combine is not None:
            varies = self._data.random.is_independent
            batches = combined_batches(list(readers), self._combine, self._pass(), self._votes.recall, varies)
            return itertools.islice(batches, item.position, None)
        [reader], current = readers, replace(self._pass(), seed=seeds[0])
        if reader.shards is not None:
            steps = item.position - self._first_position
            reader.shards.offset, reader.shards.owed = reader.shards.rest(self._offset, self._owed, steps)
            return reader.open(replace(current, first_step=item.position))
        if reader.stream is not None:
            reader.stream.load(reader.stream.state_at(item.position))
            return reader.open(current)
        return itertools.islice(reader.open(current), item.position, None)

    def _take(self) -> Batch:
        assert self._next is not None
        batch, self._next, self._has_fetched = self._next, None, False
        self._last = Batch(copy_containers(batch.data), 0)
        self._taken += 1
        return batch

    def _fetch(self) -> Batch | None:
        resumed, self._resumed = self._resumed, None
        with self._comm.instruments.stopwatch.timing(Phase.DATA), ExitStack() as stack:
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

    def _reset_samplers(self) -> None:
        for shards in (each.shards for each in self._readers if each.shards is not None):
            shards.offset, shards.owed, shards.is_same_pass = 0, [], False

    def _open(self, first_step: int) -> Iterator[Batch]:
        self._random_at_start, random = random_state.capture(), self._data.random
        if self._seed is None:
            is_level = not self._data.model.is_asynchronous
            updates = self._data.model.update_counts()[-1:] if is_level else []
            self._seed = derive(seed_from_state(), self._number, updates)
        current = self._pass(first_step)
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
        first_step, skipped, self._seed = 0, state["taken"], state.get("seed")
        if places.is_unopened(state):
            self._reset_samplers()
            return self._open(first_step)
        if self._shards is not None and state["items"] is not None:
            self._shards.offset, self._shards.owed = self._offset, self._owed
            first_step, skipped = self._first_position, 0
        elif state.get("streams") and self._stream is not None:
            first_step, skipped = skipped * (state["loader"] is not None), 0
        elif self._stateful is not None and state["loader"] is not None:
            first_step, skipped = skipped, 0
        if state["exhausted"]:
            return iter(())
        if self._stream is not None:
            self._stream.load((state.get("streams") or [None])[0])
        with random_state.preserved():
            if state["random_at_start"] is not None:
                random_state.restore(state["random_at_start"])
            if state.get("share", 0) is None and self._combine is None:
                self._seed = starts.take_over_start(self._readers[0], self._number) or self._seed
            batches, self._is_recalling = self._open(first_step), bool(state.get("votes"))
            for batch in itertools.islice(batches, skipped):
                self._last = batch
        return batches

    def _loaders_place(self) -> dict[str, Any]:
        saved = self._loader_state()
        # Until a stream is opened, its own count is that of the pass before.
        streams = self._streams_at() if self._batches is None else places.streams_of(self._readers, saved is not None)
        return {"loader": saved, "streams": streams, "random_at_next": None}

    def _streams_at(self) -> list[dict[str, Any] | None]:
        return [None if each.stream is None else each.stream.state_at(self.position) for each in self._readers]

    def _loader_state(self) -> Any:
        if self._stateful is None or self._batches is None or (self._stream is not None and self._stream.is_ahead):
            return None
        with random_state.preserved():
            return copy.deepcopy(self._stateful.state_dict())

    def stand_in(self) -> Any:
        if self._last is None:
            saved, firsts = self._loader_state(), [reader.first_batch() for reader in self._readers]
            if saved is not None and self._stateful is not None:
                self._stateful.load_state_dict(saved)
            if None in firsts:
                raise ConfigurationError(
                    f"Worker {self._comm.rank}'s training loader gives no batch at all, while others have data. "
                    "Every worker needs at least one."
                )
            parts: list[Any] = [[each.data] for each in firsts if each is not None]
            self._last = Batch(parts[0][0] if self._combine is None else next(self._combine(parts)), 0)
        return self._last.data
