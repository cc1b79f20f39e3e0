"""One pass over the training data, in which every worker takes the same number of steps.

A worker that runs out of data first repeats a batch as a stand-in with weight 0. So the user's step, with all of its
collectives, optimizers and schedulers, still runs everywhere, and no sample counts twice.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_distrain.data import batch_sizes, growth, owed, rewind
from lightning_distrain.data import place as places
from lightning_distrain.data.batch import Batch, Pass, copy_containers
from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.data.combination import Combine, combined_batches
from lightning_distrain.data.cursor import Cursor
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.ledger import Item
from lightning_distrain.data.loader import batch_size_of_loader, has_exact_length, length_of
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.stream import StreamSource
from lightning_distrain.data.stream_comparison import IN_TURN
from lightning_distrain.data.tail import choose_tail
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.data.votes import Votes
from lightning_distrain.log import log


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
        self.has_gone_back = False
        """Whether a resume has put samples that were owed before the rest, so that the epoch is not over."""
        self._data, self._comm = data, data.comm
        self._readers, self._number, self._combine, self._is_training = readers, number, combine, is_training
        self._loader, self._votes = readers[0].loader, Votes(data)
        self.cursor = Cursor(data, readers, number, combine, self._votes, self._pass)
        self._shards, self._stream = self.cursor.shards, self.cursor.stream
        self.others = [OtherShares(each, self._pass) for each in readers]
        self.catch_up: CatchUp | None = None
        """Takes over lost workers' batches. None except in training of an elastic job that is not asynchronous."""
        if is_training and self._comm.job.is_elastic and not data.model.is_asynchronous:
            self.catch_up = CatchUp(self._comm, readers, self._can_read, self._open_share)
        self._counted = (
            self._shards is not None and has_exact_length(self._loader) and length_of(self._loader) is not None
        )
        self._steps = self._shards.steps() if self._shards is not None and self._counted else steps
        self._tail: Tail | None = None
        self._agreed_more: bool | None = None
        self._trained: rewind.Trained = set()

    @property
    def is_resumed(self) -> bool:
        return self.cursor.resumed is not None

    @property
    def owes_first_step(self) -> bool:
        """Whether nothing has been drawn yet, and other workers are known to have a batch."""
        return self.position == self.cursor.first_position and self._steps is not None and self.position < self._steps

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
        more["is_fetched"] = is_for_joiner and self.cursor.has_fetched
        if more["is_fetched"] and self.position == 0 and self._agreed_more is None:
            more["agreed_more"] = True  # The others have begun the first step without a vote.
        return places.for_any_share(self.state()) | own | more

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
            if lookahead:
                self.cursor.look_ahead(self.position)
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
            return self._announce(batch or Batch(copy_containers(self.cursor.stand_in()), 0), item)
        if self.catch_up is not None and self._comm.job.founding.most_hosts:
            self._deal_among_present(self.catch_up)
        batch = self.cursor.take() if self.cursor.has_batch() else Batch(copy_containers(self.cursor.stand_in()), 0)
        trained = {share for share, position in self._trained if position == self.position}
        if self.catch_up is not None:
            self.catch_up.note_draw(self.position, is_followed=not self.reads_ahead, trained=trained)
        if self.reads_ahead:
            # The loss that comes next is an earlier batch's, and only an epoch's last batch is short.
            batch = Batch(batch.data, batch_size_of_loader(self._loader))
        if (own := self._readers[0].shares.own) is None or own in trained:  # A joiner may be waiting for a share.
            batch = Batch(batch.data, 0)
        self.position += 1
        self._agreed_more = None
        return self._announce(batch)

    def close(self) -> None:
        """End the epoch and release its batches. Its state can still be saved."""
        self._data.weights.note_epoch_end(self)
        self._data.epochs.pop(self, None)
        self.cursor.close()
        self._data.random.batch_share = None
        if self.catch_up is not None:
            self.catch_up.close()

    def state(self) -> dict[str, Any]:
        """Return this worker's place in the epoch. The "loader" entry is also needed after the epoch's end."""
        state = self.cursor.state(self.position) | self._owing()
        state |= {"batch_sizes": batch_sizes.of(self._readers), "is_over": self._is_over()}
        if trained := [list(each) for each in sorted(self._trained) if each[1] >= self.position]:
            return state | {"trained": trained, "reports": [each.report() for each in self._readers]}
        return state

    def resume(self, states: list[dict[str, Any]]) -> None:
        """Continue from all workers' ``state``, or from one ``place``. With other shares, the rest is divided anew."""
        first, is_joining = states[0], states[0].get("is_for_joiner", False)
        for reader, report in zip(self._readers, first["reports"] if is_joining else (), strict=False):
            reader.adopt(report)
        own = places.own_of(states, self._readers)
        state = own or first
        places.restore(self._readers, state, first, is_same_pass=True)
        goes_on_owing = self._resume_owing(first, is_joining, is_alike=own is not None)
        if self._is_training:
            self._data.model.resume_window(is_owed=owed.holds_none(first))
        is_indexed = self._shards is not None and state["items"] is not None
        is_in_turn = self._stream is not None and places.is_shared_stream(state)
        if not goes_on_owing and (is_indexed or is_in_turn):
            if self.catch_up is not None and not self._data.model.steps_alone:
                # The ledger could not name the saved gradients' batches, so they would be lost with their worker.
                first = owed.with_window(first, self._data.drop_window)
            self.has_gone_back = bool(owed.items_of(first))
        if self._shards is not None and is_indexed:
            offset, earlier = min(each["items"] for each in states), list(state["owed"])
            if self.has_gone_back:
                offset, earlier = owed.in_order(first, length_of(self._shards.source) or 2**62)
            self.position = state["position"]
            if self._counted and not is_joining and not self.is_catching_up:
                self.position = max(0, self._shards.steps() - self._shards.steps(offset))
            if own is None:
                state = state | {"exhausted": False, "random_at_next": None, "shares": self._readers[0].shares.count}
            self.cursor.resume_by_index(state | {"position": self.position, "items": offset, "owed": earlier})
        elif self._stream is not None and is_in_turn:
            state = owed.in_stream(first) if self.has_gone_back else state
            self._resume_by_reading(state, states)
            if not is_joining and not self.is_catching_up:
                self._leave_steps_for_rest(self._stream, state["streams"][0]["count"])
        elif own is not None:
            self._trained = rewind.saved_trained(first)
            state = state if goes_on_owing or is_joining else self._rewind(state, first)
            self._resume_by_reading(state, states)
        else:
            self.has_gone_back = bool(owed.items_of(first))
            if self._comm.rank == 0:
                log.warning(
                    f"The checkpoint is from {len(states)} workers that sharded their data themselves, so its place in "
                    f"the epoch means nothing to {self._comm.world_size}. The epoch starts again."
                )
        if is_joining:
            self._steps, self._agreed_more = first["steps"], first["agreed_more"]
            self.cursor.join(is_open=first["seed"] is not None or self.position > 0)

    def follow(self, states: list[dict[str, Any]]) -> None:
        """Start after the epoch that ended with these ``states``, as a stream's state may outlast an epoch."""
        own = places.own_of(states, self._readers)
        places.restore(self._readers, own or states[0], states[0], is_same_pass=False)
        if own is not None:
            self.cursor.follow(own)

    def skip(self, steps: int) -> None:
        """Skip the first ``steps`` steps. A checkpoint of another strategy records only that number."""
        items = None if self._shards is None else steps * self._shards.items_per_step
        place: dict[str, Any] = {"position": steps, "items": items, "taken": steps, "streams": [], "orders": None}
        self.resume([self.state() | place | {"streams_at": [], "votes": None}])

    def move_to(self, position: int) -> None:
        """Set the step number of the resumed place, without changing which data comes next."""
        if self._steps is not None and self._counted:
            self._steps += position - self.position
        self.cursor.renumber(self.position, position)
        self.position = position

    def _resume_by_reading(self, own: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Continue from a place that counts batches. With another batch size, only the epoch's end can be found."""
        self.position = own["position"]
        if not states[0].get("is_for_joiner") and (change := batch_sizes.change_since(own, states[0], self._readers)):
            speak_for_all = self._steps is not None or len(states) >= states[0]["shares"]
            if owed.items_of(states[0]) or not (speak_for_all and all(each["is_over"] for each in states)):
                raise batch_sizes.refusal(change)
            own, self.position = own | {"exhausted": True}, self._steps or self.position
        self.cursor.resume_by_reading(own)

    def _is_over(self) -> bool:
        """Return whether this worker is known to have no batch left."""
        length = self._steps
        if length is None and len(self._readers) == 1 and has_exact_length(self._loader):
            length = self._readers[0].length()
        return self.cursor.is_exhausted or (length is not None and self.position >= length)

    def _rewind(self, own: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        """Return this worker's place, moved back to the first step of which worker 0's place owes a batch."""
        owes = bool(owed.items_of(first) or self._trained)
        # An elastic job's ledger could not name the saved gradients' batches, so they would be lost with their worker.
        is_unnamed = self.catch_up is not None and rewind.has_same_steps(first, self._readers)
        if (owes or is_unnamed) and not self._data.model.steps_alone:
            first = owed.with_window(first, self._data.drop_window)
        if not owed.items_of(first) and not self._trained:
            return own
        step = rewind.first_owed(first)
        self._trained, self.has_gone_back = rewind.trained_since(first, step), step < first["position"]
        rewind.check(first, self._readers, self.others, has_whole_steps=not self._trained)
        return rewind.to_step(own, step, self._readers, self._number) if self.has_gone_back else own

    def _leave_steps_for_rest(self, stream: StreamSource, used: int) -> None:
        """Lower the step's number if the rest of the stream would not fit into the steps that its length gives."""
        steps, left = stream.length(), stream.length(used)
        if steps is not None and left is not None and self.position + left > steps:
            self.move_to(steps - left)

    def _deal_among_present(self, catch_up: CatchUp) -> None:
        """In a job that can grow, follow a change of the workers as soon as no batch of the old shares is needed."""
        reader, job = self._readers[0], self._comm.job
        sizes = reader.founders_sizes if len(self._readers) == 1 and not self.reads_ahead else None
        is_only = sum(each is not None for each in self._data.epochs.values()) == 1
        job.most_workers = 0 if sizes is None or not is_only else growth.most_workers(sizes)
        if sizes is not None and not job.is_detached and catch_up.ledger.is_empty and reader.deal_among_present():
            self.cursor.change_share(self.position)
            catch_up.forget_shares()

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
        """Return what a resume needs in order to train on the batches that are owed."""
        if self.catch_up is None:
            return {"catch_up": None, "reports": [each.report() for each in self._readers if self._comm.job.is_elastic]}
        return {
            "catch_up": self.catch_up.state_of_all(self._data.saves_window()),
            "reports": [each.report() for each in self._readers],
            "streams_at": places.streams_at(self._readers, self.position),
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
        if not self._data.model.steps_alone:  # Or they are in the weights, which a resume may have averaged.
            self.catch_up.note_held(first["catch_up"].get("held", []))
        return True

    def _vote_on_next_step(self) -> bool:
        job, catch_up = self._comm.job, None if self.reads_ahead else self.catch_up
        while True:
            has_batch = self.cursor.has_batch()
            if catch_up is not None:
                catch_up.prepare_vote()
                has_batch = has_batch or catch_up.has_batch(self.position)
            members, goes_on = job.members, self._votes.ask("", self.position, has_batch)
            if goes_on or catch_up is None or job.members == members:
                return goes_on

    def _pass(self, first_step: int = 0) -> Pass:
        return Pass(self.cursor.seed or 0, self._number, first_step, self._is_training, self.tail)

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
            reader.shards.offset, reader.shards.owed = self.cursor.rest(reader.shards, item.position)
            return reader.open(replace(current, first_step=item.position))
        if reader.stream is not None:
            reader.stream.load(reader.stream.state_at(item.position))
            return reader.open(current)
        return itertools.islice(reader.open(current), item.position, None)
