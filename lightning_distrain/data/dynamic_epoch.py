"""One pass over the training data, of which faster workers take more."""

from typing import Any

from lightning_distrain.data import place as places
from lightning_distrain.data.batch import Batch, copy_containers
from lightning_distrain.data.batch_queue import BatchQueue
from lightning_distrain.data.epoch import Epoch
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.training_data import TrainingData


class DynamicEpoch(Epoch):
    """An epoch whose batches come from a ``BatchQueue``. ``position`` counts the batches of all workers.

    With ``steps``, the loop passes through every position, and gets a stand-in where the batch is another worker's. So
    all workers' counters, schedulers and callbacks go through the same values. Without, it gets only its own batches.
    """

    def __init__(self, data: TrainingData, reader: Reader, number: int, queue: BatchQueue, steps: int | None) -> None:
        super().__init__(data, [reader], number)
        shards = reader.shards
        assert shards is not None
        self.queue, self._steps = queue, steps
        self._sampler: ShardSampler = shards
        self._is_resumed = False
        self._drawn: list[int] = []
        shards.queue = queue

    @property
    def is_resumed(self) -> bool:
        return self._is_resumed

    @property
    def owes_first_step(self) -> bool:
        return False

    def place(self, is_for_joiner: bool) -> dict[str, Any]:
        return super().place(is_for_joiner) | {"tickets": self.queue.place() if is_for_joiner else {}}

    def has_more(self, lookahead: bool = False) -> bool:
        return self.cursor.has_batch() if self._steps is None else self.position < self._steps

    def draw(self) -> Any:
        if self.cursor.has_batch() and (self._steps is None or self.queue.claimed[0] == self.position):
            batch, self.position = self.cursor.take(), self.queue.claimed.popleft()
            self._drawn.append(self.position)
        else:
            # Reading the loader again for a stand-in would end the pass that is under way.
            batch = Batch(
                copy_containers(self.cursor.stand_in() if self.cursor.next is None else self.cursor.next.data), 0
            )
        if self._steps is not None:
            self._data.signals.agree(self.queue.take_requests(self.position))
        self.position += 1
        return self._announce(batch)

    def give_back(self) -> BatchQueue:
        """Put the drawn batches back and return the queue, after the loop has only looked at them without training."""
        self.queue.claimed.extendleft(reversed(self._drawn))
        return self.queue

    def close(self) -> None:
        super().close()
        if self._sampler.queue is self.queue:
            self._sampler.queue = None

    def state(self) -> dict[str, Any]:
        """Return this worker's place. A run that deals differently uses "items", before which no sample is left."""
        queue, size = self.queue.state(), self._sampler.items_per_batch
        first_open = self.position if self._steps is not None else min([*queue["claimed"], self.position])
        return super().state() | {"items": first_open * size, "exhausted": False, "tickets": queue | {"size": size}}

    def resume(self, states: list[dict[str, Any]]) -> None:
        size, self._is_resumed = self._sampler.items_per_batch, True
        places.restore(self._readers, states[0], states[0], is_same_pass=True)
        if states[0].get("is_for_joiner"):
            self.position = self.cursor.first_position = states[0]["position"]
            self.queue.join(states[0]["tickets"])
            return
        self.position = self.cursor.first_position = min(state["items"] or 0 for state in states) // size
        if self._steps is None and states[0].get("tickets", {}).get("size") == size:
            self.queue.resume([state["tickets"] for state in states])
        else:
            self.queue.start_from([], self.position)

    def skip(self, steps: int) -> None:
        self.resume([{"items": steps * self._sampler.items_per_batch}])

    def move_to(self, position: int) -> None:
        self.skip(position)


def new_batch_queue(data: TrainingData, loader_key: str, window: int | None = None) -> BatchQueue:
    job, timeout = data.comm.job, data.config.timeouts.collective
    return BatchQueue(job, data.keys.new(loader_key), window or data.accumulation, timeout, data.signals)
