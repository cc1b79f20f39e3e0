"""One pass over the training data, of which faster workers take more."""

from collections.abc import Iterable
from typing import Any

from lightning_distrain.training.epoch import Epoch, copy_containers
from lightning_distrain.training.loader import batch_size_of_loader, has_exact_length, length_of, shards_of
from lightning_distrain.training.replica import Replica
from lightning_distrain.training.sampler import ShardSampler
from lightning_distrain.training.tickets import Tickets
from lightning_distrain.training.weights import batch_size_of


class DealtEpoch(Epoch):
    """``position`` counts the batches of all workers.

    With ``steps``, the loop passes through every position, and gets a stand-in where the batch is another worker's. So
    all workers' counters, schedulers and callbacks go through the same values. Without, it gets only its own batches.
    """

    def __init__(self, replica: Replica, source: Iterable[Any], loader: Any, tickets: Tickets, steps: int | None):
        super().__init__(replica, source, [loader])
        shards = shards_of(loader)
        assert shards is not None
        self.tickets, self._steps = tickets, steps
        self._sampler: ShardSampler = shards
        self._is_resumed = False
        self._drawn: list[int] = []
        is_countable = has_exact_length(loader) and length_of(loader) is not None and batch_size_of_loader(loader)
        self._items = len(shards.source) if is_countable else None  # type: ignore[arg-type]
        shards.tickets = tickets

    @property
    def is_resumed(self) -> bool:
        return self._is_resumed

    @property
    def owes_first_step(self) -> bool:
        return False

    @property
    def steps(self) -> int | None:
        return None

    def has_room(self) -> bool:
        return True

    def follow_members(self) -> None:
        """Whoever is there takes the next ticket."""

    def place(self) -> dict[str, Any]:
        return super().place() | {"tickets": self.tickets.place()}

    def has_more(self, lookahead: bool = False) -> bool:
        return self.has_own_batch() if self._steps is None else self.position < self._steps

    def draw(self) -> Any:
        if self.has_own_batch() and (self._steps is None or self.tickets.claimed[0] == self.position):
            batch, self.position = self._take(), self.tickets.claimed.popleft()
            self._drawn.append(self.position)
            size = batch_size_of(batch) or None
            if self._items is not None:
                size = min(self._sampler.items_per_batch, self._items - self.position * self._sampler.items_per_batch)
        else:
            # Reading the loader again for a stand-in would end the pass that is under way.
            batch, size = copy_containers(self._next if self.has_own_batch() else self.stand_in()), 0
        if self._steps is not None:
            self._replica.reducer.agree_on_requests([{"requests": self.tickets.take_requests(self.position)}])
        self.position += 1
        self._replica.weights.note_batch(self, size)
        return batch

    def give_back(self) -> Tickets:
        """After a mere look at some batches. They are still this worker's to train on."""
        self.tickets.claimed.extendleft(reversed(self._drawn))
        return self.tickets

    def close(self) -> None:
        super().close()
        if self._sampler.tickets is self.tickets:
            self._sampler.tickets = None

    def state(self) -> dict[str, Any]:
        """``items`` is for a run that deals in another way: no sample before it is left."""
        tickets, size = self.tickets.state(), self._sampler.items_per_batch
        first_open = self.position if self._steps is not None else min([*tickets["claimed"], self.position])
        return super().state() | {"items": first_open * size, "exhausted": False, "tickets": tickets | {"size": size}}

    def resume(self, states: list[dict[str, Any]]) -> None:
        size, self._is_resumed = self._sampler.items_per_batch, True
        if "members" in states[0]:
            self.position = self._first_position = states[0]["position"]
            self.tickets.join(states[0]["tickets"])
            return
        self.position = self._first_position = min(state["items"] or 0 for state in states) // size
        if self._steps is None and states[0].get("tickets", {}).get("size") == size:
            self.tickets.resume([state["tickets"] for state in states])
        else:
            self.tickets.start_from([], self.position)

    def skip(self, steps: int) -> None:
        self.resume([{"items": steps * self._sampler.items_per_batch}])

    def move_to(self, position: int) -> None:
        self.skip(position)


def new_tickets(replica: Replica, loader_key: str, window: int | None = None) -> Tickets:
    job, timeout = replica.courier.job, replica.config.timeouts.collective
    return Tickets(job, replica.occasion(loader_key), window or replica.accumulation, timeout, replica.reducer)
