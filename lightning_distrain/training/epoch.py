"""One pass over the training data, in which every worker takes the same number of steps.

A worker that runs out of data first repeats a batch as a stand-in with weight 0. So the user's step, with all of its
collectives, optimizers and schedulers, still runs everywhere, and no sample counts twice.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from torch.nn import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.config import compressor_for, takes_local_steps
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.training import random_state
from lightning_distrain.training.data import place as places
from lightning_distrain.training.data.batch import Batch, Pass, copy_containers
from lightning_distrain.training.data.combination import Combine, combined_batches
from lightning_distrain.training.data.dealing import Tail
from lightning_distrain.training.data.reader import Reader
from lightning_distrain.training.loader import (
    batch_size_of_loader,
    follow_members,
    has_exact_length,
    is_stateful,
    length_of,
)
from lightning_distrain.training.replica import Replica
from lightning_distrain.training.worker_random import advance, derive, seed_from_state


class Epoch:
    """Draws from one loader, or from several that ``combine`` makes one batch of."""

    def __init__(
        self,
        replica: Replica,
        readers: list[Reader],
        number: int,
        steps: int | None = None,
        combine: Combine | None = None,
        is_training: bool = True,
    ) -> None:
        """``steps`` is the agreed length, if that is reliable. Without it the workers vote before each step."""
        self.position = 0
        self.reads_ahead = False
        """Whether the loop draws batches before it has trained on the last, so that it can take no stand-in."""
        self._replica, self._courier = replica, replica.courier
        self._readers, self._number, self._combine, self._is_training = readers, number, combine, is_training
        self._loader, is_single = readers[0].loader, len(readers) == 1
        self._shards, self._stream = (readers[0].shards, readers[0].stream) if is_single else (None, None)
        if is_single:
            follow_members(self._loader, self._courier)
        self._members = self._courier.job.members
        self._shared: dict[str, int] = {}
        """For each of them, the position up to which its work has reached the others."""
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
        self._occasion: str | None = None
        self._agreed_more: bool | None = None
        self._before_lookahead: dict[str, Any] | None = None
        self._random_at_start: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None

    @property
    def is_resumed(self) -> bool:
        return self._resumed is not None

    @property
    def owes_first_step(self) -> bool:
        """Nothing has been drawn yet, and other workers are known to have a batch."""
        return self.position == self._first_position and self._steps is not None and self.position < self._steps

    @property
    def steps(self) -> int | None:
        """Its length, if that follows the number of workers."""
        return self._steps if self._counted else None

    def has_room(self) -> bool:
        """Whether a step would be left if all workers were back."""
        shards = self._shards
        if shards is None or not self._counted or not self.position:
            return True
        left = shards.remaining(self._offset) - (self.position - self._first_position) * shards.items_per_step
        return left >= self._courier.job.founding.world_size * shards.items_per_batch

    def note_shared(self) -> None:
        self._shared |= dict.fromkeys(self._courier.job.members or (), self.position)

    def follow_members(self) -> None:
        """Shares the rest out anew, with what lost workers had drawn. After the last draw it is too late for that."""
        shards, earlier, members = self._shards, self._members, self._courier.job.members
        # In evaluation, the workers do not learn of a loss at the same step. They make up for it at the end.
        if members == earlier or members is None or shards is None or not (self._is_training or self._shared):
            return
        if self._counted and self._steps is not None and self.position >= self._steps:
            return
        first = self._first_position
        readers = (earlier or [])[:: self._courier.layout.batch_sharers]
        lost = {rank: each for rank, each in enumerate(readers) if each not in members}
        unshared = {rank: max(0, self._shared.get(each, 0) - first) for rank, each in lost.items()}
        self._offset, self._owed = shards.rest(self._offset, self._owed, self.position - first, unshared)
        self._members, self._first_position = members, self.position
        follow_members(self._loader, self._courier)
        shards.is_same_pass = True
        if self._counted:
            self._steps = self.position + shards.steps(self._offset)
        self._has_fetched, self._before_lookahead, self._resumed = False, None, None
        self._resumed = self.state() | {"exhausted": False}

    def place(self) -> dict[str, Any]:
        """For a worker that joins just before the next draw."""
        fresh: dict[str, Any] = {
            "taken": 0,
            "exhausted": False,
            "random_at_start": None,
            "random_at_next": None,
            "loader": None,
        }
        fresh |= {"streams": places.streams_for_joiner(self._readers), "orders": places.orders_of(self._readers)}
        return self.state() | fresh | {"steps": self._steps, "members": self._members, "occasion": self._occasion}

    def has_own_batch(self) -> bool:
        if not self._has_fetched:
            self._next, self._has_fetched = self._fetch(), True
        return self._next is not None

    def tail(self) -> Tail:
        """How to deal the last step if it is short. The answer stays the same once it has been given."""
        if self._tail is None:
            self._tail = self._choose_tail() if self._is_training else Tail.EVEN
        return self._tail

    def has_more(self, lookahead: bool = False) -> bool:
        """Whether any worker has another batch. ``lookahead``: a checkpoint may come before that batch is drawn."""
        self.follow_members()
        if self._steps is not None:
            return self.position < self._steps
        if self._agreed_more is None:
            if lookahead and not self._has_fetched:
                before = self._loaders_place() | {"random_at_next": random_state.capture()}
                self._before_lookahead = before if self.has_own_batch() else None
            self._agreed_more = self._vote("", self.position, self.has_own_batch())
        return self._agreed_more

    def draw(self) -> Any:
        self.follow_members()
        if self not in self._replica.epochs:
            self._replica.epochs.append(self)
            self._replica.observer.loader_workers = getattr(self._loader, "num_workers", 0)
        batch = self._take() if self.has_own_batch() else Batch(copy_containers(self.stand_in()), 0)
        if self.reads_ahead:
            # The loss that comes next is an earlier batch's, and only an epoch's last batch is short.
            batch = Batch(batch.data, batch_size_of_loader(self._loader))
        self.position += 1
        self._agreed_more = self._before_lookahead = None
        self._announce(batch)
        return batch.data

    def close(self) -> None:
        """The place can still be saved."""
        self._replica.weights.note_epoch_end(self)
        if self in self._replica.epochs:
            self._replica.epochs.remove(self)
        self._batches, self._next, self._last, self._has_fetched = iter(()), None, None, False
        self._reset_samplers()

    def state(self) -> dict[str, Any]:
        """This worker's place. ``loader`` is of use after the epoch's end too."""
        self.follow_members()
        if self._resumed is not None:
            return self._resumed
        items, owed = None, self._owed
        if self._shards is not None:
            items, owed = self._shards.rest(self._offset, owed, self.position - self._first_position, {})
        return (self._before_lookahead or self._loaders_place()) | {
            "position": self.position,
            "batch_sharers": self._courier.layout.batch_sharers,
            "items": items,
            "owed": owed,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "random_at_start": self._random_at_start,
            "seed": self._seed,
            "orders": None if self._courier.rank else places.orders_of(self._readers),
        }

    def resume(self, states: list[dict[str, Any]]) -> None:
        """Goes on from the workers' ``state``. If their number has changed, the rest is shared out anew."""
        places.restore(self._readers, self._own_of(states), states[0], is_same_pass=True)
        if "members" in states[0]:
            self._join(states[0])
            return
        same_workers = self._are_alike(states)
        state = self._own_of(states)
        if self._shards is not None and state["items"] is not None:
            self._offset, self._owed = min(each["items"] for each in states), list(state["owed"])
            self.position = state["position"]
            if self._counted:
                self.position = max(0, self._shards.steps() - self._shards.steps(self._offset))
            self._first_position = self.position
            self._resumed = state | {"position": self.position}
            if not same_workers:
                self._resumed |= {"exhausted": False, "random_at_next": None}
        elif same_workers or places.is_shared_stream(state):
            self.position, self._taken, self._resumed = state["position"], state["taken"], state
            if self._stateful is not None and state["loader"] is not None:
                self._stateful.load_state_dict(state["loader"])
        elif self._courier.rank == 0:
            log.warning(
                f"The checkpoint is from {len(states)} workers that sharded their data themselves, so its place in "
                f"the epoch means nothing to {self._courier.world_size}. The epoch starts again."
            )

    def follow(self, states: list[dict[str, Any]]) -> None:
        """Starts after the epoch whose last ``state`` these are: a stream's state may outlast an epoch."""
        places.restore(self._readers, self._own_of(states), states[0], is_same_pass=False)
        if self._are_alike(states) and self._stateful is not None:
            saved = states[self._courier.rank]["loader"]
            if saved is not None and states[self._courier.rank]["exhausted"]:
                self._stateful.load_state_dict(saved)

    def skip(self, steps: int) -> None:
        """Goes on after ``steps``, which is all that a checkpoint of another strategy says."""
        items = None if self._shards is None else steps * self._shards.items_per_step
        place: dict[str, Any] = {"position": steps, "items": items, "taken": steps, "streams": [], "orders": None}
        self.resume([self.state() | place] * self._courier.world_size)

    def move_to(self, position: int) -> None:
        """Gives the place that was resumed another index."""
        if self._steps is not None and self._counted:
            self._steps += position - self.position
        self.position = self._first_position = position

    def _choose_tail(self) -> Tail:
        replica, config = self._replica, self._replica.config
        layers = [each for module in replica.modules for each in module.modules()]
        # SyncBatchNorm takes a single sample, but would count a stand-in's.
        if self.reads_ahead or any(isinstance(each, SyncBatchNorm) for each in layers):
            return Tail.EVEN
        if any(isinstance(each, _BatchNorm) for each in layers):
            return Tail.PAIRS_ALWAYS
        # Other code may fail on a single sample too, so pairs are dealt wherever that leaves the result as it is.
        is_exact = compressor_for(config) is None and not takes_local_steps(config) and not config.auto_tune
        takes_stand_ins = all(each is self for each in replica.epochs)
        return Tail.PAIRS if is_exact and takes_stand_ins and replica.random.is_independent else Tail.EVEN

    def _announce(self, batch: Batch) -> None:
        self._replica.weights.note_batch(self, batch.size, batch.data)
        if not self._replica.is_evaluating:
            self._replica.snapshot.before_batch()

    def _own_of(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return states[self._courier.rank if self._are_alike(states) else 0]

    def _are_alike(self, states: list[dict[str, Any]]) -> bool:
        """Whether the data was shared out as it is now."""
        sharers = states[0]["batch_sharers"]
        return (len(states), sharers) == (self._courier.world_size, self._courier.layout.batch_sharers)

    def _join(self, place: dict[str, Any]) -> None:
        self.position = self._first_position = place["position"]
        self._offset, self._owed, self._steps = place["items"] or 0, place["owed"], place["steps"]
        self._occasion, self._agreed_more = place["occasion"], True
        self._resumed = {key: part for key, part in place.items() if key != "members"}

    def _vote(self, subject: str, step: int, has_batch: bool) -> bool:
        replica = self._replica
        if not replica.steps_alone:
            return any(self._courier.share("the vote on the epoch's end", has_batch))
        if replica.servers is not None:
            return has_batch
        self._occasion = self._occasion or replica.occasion("epoch")
        job, occasion, seconds = self._courier.job, self._occasion + subject, replica.config.timeouts.collective
        return job.persist(lambda: job.noticeboard.anyone_has(occasion, step, has_batch, seconds))

    def _take(self) -> Batch:
        assert self._next is not None
        batch, self._next, self._has_fetched = self._next, None, False
        self._last = Batch(copy_containers(batch.data), 0)
        self._taken += 1
        return batch

    def _fetch(self) -> Batch | None:
        resumed, self._resumed = self._resumed, None
        with self._courier.instruments.stopwatch.timing(Phase.DATA), ExitStack() as stack:
            if resumed is not None or self._batches is None:
                # Only afterwards: a loader without worker processes may first read its sampler for its first batch.
                stack.callback(self._reset_samplers)
            if resumed is not None:
                self._batches = self._reopen(resumed)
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
        self._random_at_start, random = random_state.capture(), self._replica.random
        if self._seed is None:
            is_level = self._replica.servers is None
            updates = [update.updates for update in self._replica.updates.values() if is_level][-1:]
            self._seed = derive(seed_from_state(), self._number, updates)
        current = Pass(self._seed, self._number, first_step, self._is_training, self.tail)
        # Loaders draw unlike numbers of seeds, as a stateful one does after a resume. One draw stands for them all.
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
        """Skips by index if the sampler is ours, by the loader's own state if it has one, else by reading."""
        first_step, skipped, self._seed = 0, state["taken"], state.get("seed")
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
            batches = self._open(first_step)
            for batch in itertools.islice(batches, skipped):
                self._last = batch
        return batches

    def _loaders_place(self) -> dict[str, Any]:
        saved = self._loader_state()
        return {"loader": saved, "streams": places.streams_of(self._readers, saved is not None), "random_at_next": None}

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
                    f"Worker {self._courier.rank}'s training loader gives no batch at all, while others have data. "
                    "Every worker needs at least one."
                )
            parts: list[Any] = [[each.data] for each in firsts if each is not None]
            self._last = Batch(parts[0][0] if self._combine is None else next(self._combine(parts)), 0)
        return self._last.data
