"""The rules by which workers agree on each new view. It has no thread, socket or clock of its own.

Each worker publishes one record and reads the others'. After an alarm, the record holds the losses that the worker
knows of, which only grow, and its count of finished collectives, which is then fixed. The next view is decided when all
survivors publish the same losses. A worker that sees another's decision adopts it.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lightning_distrain.membership.elastic.view import Loss, Member, View

_MOST_LOST = 100


class Observation(NamedTuple):
    """What one worker knows of another at one moment."""

    record: dict[str, Any]
    """The last record that was read from it, or an empty one."""
    loss: Loss | None = None
    ended_unheard: bool = False
    """Whether it has ended, and has not answered since this process was last paused."""


class Excluded(Exception):
    """This worker has no place in the job any more. The message says why."""


class Generation:
    """The state of the job during one view, until the next view replaces it."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.alarm = threading.Event()
        self.on_alarm: list[Callable[[], None]] = []
        self.results: dict[str, int] = {}
        self.losses: dict[str, int] = {}
        self.joining: list[Member] = []
        self.next: Generation | None = None


class Quorum:
    """One worker's side of the agreement. Its owner alternately calls ``advance`` and publishes ``record``."""

    def __init__(self, me: Member, view: View, size: int | None, may_divide: bool) -> None:
        """Start from ``view``. If ``me`` is not in it, only watch until it is admitted.

        ``size`` is the number of workers of the whole job, or None if it can grow.
        """
        self.me, self.view = me, view
        """The latest view that this worker knows of."""
        self.generation = Generation(view) if me.id in view.ids else None
        self._size, self._may_divide = size, may_divide
        self._record: dict[str, Any] = {}

    def note_result(self, generation: Generation, subgroup: str) -> int | None:
        """Count a collective whose result this worker has. Return the count, or None if an alarm came first."""
        if generation.alarm.is_set():
            return None
        generation.results[subgroup] = generation.results.get(subgroup, 0) + 1
        return generation.results[subgroup]

    def raise_alarm(self, generation: Generation, evict: Iterable[str] = (), joining: Iterable[Member] = ()) -> None:
        """Propose to end ``generation``. Workers are admitted only by the first worker, and only if none is lost."""
        if (current := self.generation) is not None and (evicted := set(evict) & set(current.view.ids)):
            current.losses |= dict.fromkeys(evicted, Loss.EVICTED)
            current.alarm.set()
        if not generation.alarm.is_set():
            generation.joining = list(joining)
            generation.alarm.set()

    def advance(self, others: Mapping[str, Observation]) -> None:
        """Take in what is known of the other members of ``view``, and begin the next generation if it is decided.

        Raises ``Excluded`` if this worker must end.
        """
        if self.generation is None:
            self._watch(others)
        elif decided := self._read_proposals(self.generation, others) or self._decide(self.generation, others):
            self._begin(decided)

    def record(self) -> dict[str, Any]:
        """Return what this worker tells the others. The caller must publish it before the next ``advance``."""
        record: dict[str, Any] = {}
        if (generation := self.generation) is not None:
            name, earlier = generation.view.name, self._record
            record = {"name": name, "view": earlier["view"] if earlier.get("name") == name else self.view.to_json()}
            if generation.alarm.is_set() and self.me.id not in generation.losses:
                record["proposal"] = _proposal(generation)
        self._record = record
        return record

    def _watch(self, others: Mapping[str, Observation]) -> None:
        views = (View.from_json(each.record["view"]) for each in others.values() if each.record.get("view"))
        latest = max((self.view, *views), key=lambda view: view.generation)
        if self.me.id in latest.ids:
            self._begin(latest)
        elif latest is self.view and all(each.loss for each in others.values()):
            raise Excluded("the job that it was to join has ended")
        self.view = latest

    def _read_proposals(self, generation: Generation, others: Mapping[str, Observation]) -> View | None:
        """Add the others' losses to this worker's. Return the next view if one of them has decided on it."""
        kept = {each: seen for each, seen in others.items() if each not in generation.losses}
        if kept and all(seen.ended_unheard for seen in kept.values()):
            raise Excluded("it was frozen, and the others have ended meanwhile")
        for each, seen in kept.items():
            if each not in generation.losses and (decided := self._read_record(generation, each, seen.record)):
                return decided
        if self.me.id in generation.losses:
            raise Excluded("it was evicted")
        for each, seen in others.items():
            if seen.loss is not None:
                generation.losses.setdefault(each, seen.loss)
        return None

    def _read_record(self, generation: Generation, author: str, record: dict[str, Any]) -> View | None:
        view, losses, proposal = generation.view, generation.losses, record.get("proposal")
        if not record.get("view") or record["view"]["generation"] < view.generation:
            return None
        if record["name"] != view.name:
            theirs = View.from_json(record["view"])
            if self.me.id in theirs.ids and theirs.generation > view.generation:
                return theirs
            if self.me.id not in theirs.ids and theirs.has_quorum and (view.name, True) not in theirs.divisions:
                raise Excluded("the others have gone on without it")
            losses[author] = Loss.CUT_OFF
        elif proposal and self.me.id in proposal["losses"] and not proposal["has_quorum"]:
            losses[author] = Loss.CUT_OFF
        elif proposal:
            losses |= {each: max(loss, losses.get(each, 0)) for each, loss in proposal["losses"].items()}
            generation.alarm.set()
        return None

    def _decide(self, generation: Generation, others: Mapping[str, Observation]) -> View | None:
        """Return the next view if all who are left have published the same losses."""
        view, losses = generation.view, generation.losses
        if losses:
            generation.alarm.set()
        own = self._record.get("proposal")
        if not generation.alarm.is_set() or own is None or own != _proposal(generation):
            return None  # The others may decide by this worker's proposal, so it is published first.
        kept = tuple(member for member in view.members if member.id not in losses)
        proposals = {each.id: own if each == self.me else others[each.id].record.get("proposal") or {} for each in kept}
        if any((each.get("view"), each.get("losses")) != (view.name, own["losses"]) for each in proposals.values()):
            return None
        members = kept + tuple(Member(*each) for each in proposals[kept[0].id]["joining"] if not losses)
        results = {each: proposal["results"] for each, proposal in proposals.items()}
        founders = sum(member in kept for member in view.members[: view.founders])
        division = view.division_by(losses) if self._may_divide else None
        divisions = () if len(members) == self._size else (*view.divisions, *filter(None, [division]))[-_MOST_LOST:]
        has_quorum = own["has_quorum"] or division is not None
        lost = [*view.lost, *sorted(losses)][-_MOST_LOST:]
        return View(view.generation + 1, members, founders, has_quorum, own["losses"], results, divisions, lost)

    def _begin(self, view: View) -> None:
        earlier, self.generation, self.view = self.generation, Generation(view), view
        if earlier is not None:
            self.generation.losses = {each: loss for each, loss in earlier.losses.items() if each in view.ids}
            earlier.next = self.generation
            earlier.alarm.set()


def _proposal(generation: Generation) -> dict[str, Any]:
    return {
        "view": generation.view.name,
        "losses": {each: int(loss) for each, loss in generation.losses.items()},
        "has_quorum": generation.view.is_quorum_without(generation.losses),
        "results": generation.results,
        "joining": list(map(list, generation.joining)),
    }
