"""One pass over the training data, in which every worker takes the same number of steps.

A worker that runs out of data first repeats a batch as a stand-in with weight 0. So the user's step, with all of its
collectives, optimizers and schedulers, still runs everywhere, and no sample counts twice.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack
from typing import Any

import torch

from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.training import random_state
from lightning_distrain.training.loader import (
    batch_size_of_loader,
    follow_members,
    has_exact_length,
    length_of,
    shards_of,
)
from lightning_distrain.training.replica import Replica
from lightning_distrain.training.weights import batch_size_of

_END = object()
_NOTHING = object()


class Epoch:
    """``source`` yields the batches of ``loaders``: it is the one loader, or Lightning's combination of them."""

    def __init__(self, replica: Replica, source: Iterable[Any], loaders: list[Any], steps: int | None = None) -> None:
        """``steps`` is the agreed length, if that is reliable. Without it the workers vote before each step."""
        self.position = 0
        self._replica, self._courier = replica, replica.courier
        self._source, self._loaders = source, loaders
        self._shards = shards_of(loaders[0]) if len(loaders) == 1 else None
        if len(loaders) == 1:
            follow_members(loaders[0], self._courier)
        self._members = self._courier.job.members
        self._shared: dict[str, int] = {}
        """For each of them, the position up to which its work has reached the others."""
        self._counted = self._shards is not None and has_exact_length(loaders[0]) and length_of(loaders[0]) is not None
        self._steps = self._shards.steps() if self._shards is not None and self._counted else steps
        # Several loaders may cycle, and their own states do not say where in the combination they were.
        has_state = all(hasattr(loaders[0], method) for method in ("state_dict", "load_state_dict"))
        self._stateful = loaders[0] if has_state and len(loaders) == 1 and self._shards is None else None
        self._exhausted = False
        self._offset = 0
        self._owed: list[int] = []
        self._first_position = 0
        self._taken = 0
        self._batches: Iterator[Any] | None = None
        self._next: Any = _NOTHING
        self._last: Any = _NOTHING
        self._occasion: str | None = None
        self._agreed_more: bool | None = None
        self._before_lookahead: dict[str, Any] | None = None
        self._random_at_start: dict[str, Any] | None = None
        self._random_before_stand_ins: dict[str, Any] | None = None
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
        if members == earlier or members is None or shards is None:
            return
        if self._counted and self._steps is not None and self.position >= self._steps:
            return
        first = self._first_position
        readers = (earlier or [])[:: self._courier.layout.batch_sharers]
        lost = {rank: each for rank, each in enumerate(readers) if each not in members}
        unshared = {rank: max(0, self._shared.get(each, 0) - first) for rank, each in lost.items()}
        self._offset, self._owed = shards.rest(self._offset, self._owed, self.position - first, unshared)
        self._members, self._first_position = members, self.position
        follow_members(self._loaders[0], self._courier)
        if self._counted:
            self._steps = self.position + shards.steps(self._offset)
        self._next, self._before_lookahead, self._resumed = _NOTHING, None, None
        self._resumed = self.state() | {"exhausted": False}

    def place(self) -> dict[str, Any]:
        """For a worker that joins just before the next draw."""
        fresh = {"taken": 0, "exhausted": False, "random_at_start": None, "random_at_next": None, "loader": None}
        return self.state() | fresh | {"steps": self._steps, "members": self._members, "occasion": self._occasion}

    def has_own_batch(self) -> bool:
        if self._next is _NOTHING:
            self._next = self._fetch()
        return self._next is not _END

    def has_more(self, lookahead: bool = False) -> bool:
        """Whether any worker has another batch. ``lookahead``: a checkpoint may come before that batch is drawn."""
        self.follow_members()
        if self._steps is not None:
            return self.position < self._steps
        if self._agreed_more is None:
            if lookahead and self._next is _NOTHING:
                before = {"loader": self._loader_state(), "random": random_state.capture()}
                self._before_lookahead = before if self.has_own_batch() else None
            self._agreed_more = self._vote()
        return self._agreed_more

    def draw(self) -> Any:
        self.follow_members()
        if self not in self._replica.epochs:
            self._replica.epochs.append(self)
            self._replica.observer.loader_workers = getattr(self._loaders[0], "num_workers", 0)
        if self.has_own_batch():
            batch = self._take()
            size = self._size_of(batch)
        else:
            # Which batch stands in differs after a resume, so what it draws at random must not count.
            replica = self._replica
            self._random_before_stand_ins = self._random_before_stand_ins or random_state.capture(
                replica.courier.device
            )
            replica.random_to_save = self._random_before_stand_ins
            batch, size = copy_containers(self.stand_in()), 0
        self.position += 1
        self._agreed_more = self._before_lookahead = None
        self._replica.weights.note_batch(self, size)
        return batch

    def close(self) -> None:
        """The place can still be saved."""
        self._replica.weights.note_epoch_end(self)
        if self in self._replica.epochs:
            self._replica.epochs.remove(self)
        if self._random_before_stand_ins is not None:
            random_state.restore(self._random_before_stand_ins, self._courier.device)
            self._random_before_stand_ins = self._replica.random_to_save = None
        self._batches = iter(())
        self._next = self._last = _NOTHING

    def state(self) -> dict[str, Any]:
        """This worker's place. ``loader`` is of use after the epoch's end too."""
        self.follow_members()
        if self._resumed is not None:
            return self._resumed
        ahead = self._before_lookahead or {"loader": self._loader_state(), "random": None}
        items, owed = None, self._owed
        if self._shards is not None:
            items, owed = self._shards.rest(self._offset, owed, self.position - self._first_position, {})
        return {
            "position": self.position,
            "batch_sharers": self._courier.layout.batch_sharers,
            "items": items,
            "owed": owed,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "random_at_start": self._random_at_start,
            "random_at_next": ahead["random"],
            "loader": ahead["loader"],
        }

    def resume(self, states: list[dict[str, Any]]) -> None:
        """Goes on from the workers' ``state``. If their number has changed, the rest is shared out anew."""
        if "members" in states[0]:
            self._join(states[0])
            return
        same_workers = self._are_alike(states)
        state = states[self._courier.rank if same_workers else 0]
        if self._shards is not None and state["items"] is not None:
            self._offset, self._owed = min(each["items"] for each in states), list(state["owed"])
            self.position = state["position"]
            if self._counted:
                self.position = max(0, self._shards.steps() - self._shards.steps(self._offset))
            self._first_position = self.position
            self._resumed = state | {"position": self.position}
            if not same_workers:
                self._resumed |= {"exhausted": False, "random_at_next": None}
        elif same_workers:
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
        if self._are_alike(states) and self._stateful is not None:
            saved = states[self._courier.rank]["loader"]
            if saved is not None and states[self._courier.rank]["exhausted"]:
                self._stateful.load_state_dict(saved)

    def skip(self, steps: int) -> None:
        """Goes on after ``steps``, which is all that a checkpoint of another strategy says."""
        items = None if self._shards is None else steps * self._shards.items_per_step
        self.resume([self.state() | {"position": steps, "items": items, "taken": steps}] * self._courier.world_size)

    def move_to(self, position: int) -> None:
        """Gives the place that was resumed another index."""
        if self._steps is not None and self._counted:
            self._steps += position - self.position
        self.position = self._first_position = position

    def _are_alike(self, states: list[dict[str, Any]]) -> bool:
        """Whether the data was shared out as it is now."""
        sharers = states[0]["batch_sharers"]
        return (len(states), sharers) == (self._courier.world_size, self._courier.layout.batch_sharers)

    def _join(self, place: dict[str, Any]) -> None:
        self.position = self._first_position = place["position"]
        self._offset, self._owed, self._steps = place["items"] or 0, place["owed"], place["steps"]
        self._occasion, self._agreed_more = place["occasion"], True
        self._resumed = {key: part for key, part in place.items() if key != "members"}

    def _vote(self) -> bool:
        replica, has_batch = self._replica, self.has_own_batch()
        if not replica.steps_alone:
            return any(self._courier.share("the vote on the epoch's end", has_batch))
        if replica.servers is not None:
            return has_batch
        self._occasion = self._occasion or replica.occasion("epoch")
        job, occasion, seconds = self._courier.job, self._occasion, replica.config.timeouts.collective
        return job.persist(lambda: job.noticeboard.anyone_has(occasion, self.position, has_batch, seconds))

    def _take(self) -> Any:
        batch, self._next = self._next, _NOTHING
        self._last = copy_containers(batch)
        self._taken += 1
        return batch

    def _fetch(self) -> Any:
        resumed, self._resumed = self._resumed, None
        with self._courier.instruments.stopwatch.timing(Phase.DATA), ExitStack() as stack:
            if resumed is not None:
                self._batches = self._reopen(resumed)
                if self._shards is not None:
                    # Only afterwards: a loader without worker processes first reads its sampler for its first batch.
                    stack.callback(vars(self._shards).update, offset=0, owed=[])
                if resumed["random_at_next"] is not None:
                    stack.enter_context(random_state.preserved())
                    random_state.restore(resumed["random_at_next"])
            elif self._batches is None:
                self._batches = self._open()
            batch = next(self._batches, _END)
        self._exhausted = batch is _END
        return batch

    def _open(self) -> Iterator[Any]:
        self._random_at_start = random_state.capture()
        if self._stateful is None:
            return iter(self._source)
        # After `load_state_dict` such a loader draws more seeds than otherwise. One draw stands for them all.
        with random_state.preserved():
            batches = iter(self._source)
        torch.empty((), dtype=torch.int64).random_()
        return batches

    def _reopen(self, state: dict[str, Any]) -> Iterator[Any]:
        """Skips by index if the sampler is ours, by the loader's own state if it has one, else by reading."""
        skipped = state["taken"]
        with random_state.preserved():
            if state["random_at_start"] is not None:
                random_state.restore(state["random_at_start"])
            if self._shards is not None and state["items"] is not None:
                self._shards.offset, self._shards.owed, skipped = self._offset, self._owed, 0
            elif self._stateful is not None and state["loader"] is not None:
                skipped = 0
            batches = iter(()) if state["exhausted"] else self._open()
            for _ in itertools.islice(batches, skipped):
                pass
        return batches

    def _loader_state(self) -> Any:
        if self._stateful is None or self._batches is None:
            return None
        with random_state.preserved():
            return copy.deepcopy(self._stateful.state_dict())

    def _size_of(self, batch: Any) -> int | None:
        """By count where we can: the first dimension of a batch is not always its size."""
        shards = self._shards
        if shards is None or not self._counted or batch_size_of_loader(self._loaders[0]) is None:
            return batch_size_of(batch) or None
        left = shards.remaining(self._offset) - (self.position - self._first_position) * shards.items_per_step
        return len(range(shards.rank, min(left, shards.items_per_step), shards.world_size)) or None

    def stand_in(self) -> Any:
        if self._last is _NOTHING:
            with ExitStack() as stack:
                for shards in map(shards_of, self._loaders):
                    if shards is not None:
                        shards.stand_in = True
                        stack.callback(setattr, shards, "stand_in", False)
                if (saved := self._loader_state()) is not None and self._stateful is not None:
                    stack.callback(self._stateful.load_state_dict, saved)
                self._last = next(iter(self._source), _NOTHING)
        if self._last is _NOTHING:
            raise ConfigurationError(
                f"Worker {self._courier.rank}'s training loader gives no batch at all, while others have data. "
                "Every worker needs at least one."
            )
        return self._last


def copy_containers(batch: Any, depth: int = 3) -> Any:
    """A step may change its batch's containers, as with ``batch.pop("labels")``. The tensors are shared."""
    if depth and isinstance(batch, MutableMapping):
        twin = copy.copy(batch)
        twin.update({key: copy_containers(part, depth - 1) for key, part in batch.items()})
        return twin
    if depth and type(batch) in (list, tuple):
        return type(batch)(copy_containers(part, depth - 1) for part in batch)
    return batch
