"""Agrees with the other workers on each new view, in a thread of its own, whatever the training loop is doing.

Each worker publishes one record in its own store, and reads the others'. After an alarm the record has the losses that
the worker knows of, which only grow, and its count of results, which no longer does. A view is decided when all who are
left publish the same losses, and a worker that sees another's decision takes it over.
"""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_distrain.membership.elastic.heartbeat import RECORD, Peer
from lightning_distrain.membership.elastic.view import Loss, Member, View

_LONGEST_TICK_SECONDS = 0.5
_HASTY_SECONDS = 0.004
_POSTING_SECONDS = 1.0


class Term:
    """The time for which one view holds."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.alarm = threading.Event()
        self.on_alarm: list[Callable[[], None]] = []
        self.results: dict[str, int] = {}
        self.losses: dict[str, int] = {}
        self.joining: list[Member] = []
        self.next: Term | None = None


class Council:
    def __init__(
        self,
        me: Member,
        store: dist.Store,
        size: int,
        timeout: float,
        quit_job: Callable[[bool, str], NoReturn],
        may_divide: bool,
    ) -> None:
        """``quit_job(was_member, cause)`` ends this process. ``may_divide``: both of two equal halves go on."""
        self._may_divide = may_divide
        self.me, self.store = me, store
        self.term: Term | None = None
        self.seen: View | None = None
        """Before this worker is admitted: the latest view of those that it wants to join."""
        self.on_knock: Callable[[], None] = lambda: None
        self._size, self._timeout, self._quit = size, timeout, quit_job
        self._peers: dict[str, Peer] = {}
        self._is_knocking = self._has_left = False
        self._published: dict[str, Any] = {}
        self._informed_at = time.monotonic()
        self._tick = min(_LONGEST_TICK_SECONDS, timeout / 10)
        """Without a spare core, each waking of a thread holds up all workers. Deaths and alarms need no tick."""
        self._expects_news_in: Term | None = None
        self._changed = threading.Condition()
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="distrain-council", daemon=True)

    def start(self, view: View) -> None:
        """As a member of ``view``, or as an onlooker."""
        if self.me.id in view.ids:
            self._begin(view)
        else:
            self.seen = view
            self._watch(view.members)
        self._publish()
        self._thread.start()

    def leave(self) -> None:
        if not self._has_left and self._thread.is_alive():
            self._has_left = True
            self._news.set()
            self._thread.join(2)
            peers = list(self._peers.values())
            self._watch([])
            for peer in peers:
                peer.join(0.1)

    def note_result(self, term: Term, team: str) -> int | None:
        """Counts a collective whose result this worker has. None if it is too late for that."""
        with self._changed:
            if term.alarm.is_set():
                return None
            term.results[team] = term.results.get(team, 0) + 1
            return term.results[team]

    def raise_alarm(self, term: Term, evict: Iterable[str] = (), joining: Iterable[Member] = ()) -> None:
        with self._changed:
            if (current := self.term) is not None and (evicted := set(evict) & set(current.view.ids)):
                current.losses |= dict.fromkeys(evicted, Loss.EVICTED)
                current.alarm.set()
            if not term.alarm.is_set():
                term.joining = list(joining)
                term.alarm.set()
        self._news.set()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def expect_news(self) -> None:
        self._expects_news_in = self.term
        for peer in list(self._peers.values()):
            peer.look_now()

    def post(self, key: str, value: str) -> None:
        """Put an entry in the other workers' stores, and wait a moment for it to arrive."""
        peers, deadline = list(self._peers.values()), time.monotonic() + _POSTING_SECONDS
        for peer in peers:
            peer.outbox.append((key, value))
            peer.look_now()
        while any(peer.outbox and not peer.is_doubtful() for peer in peers) and time.monotonic() < deadline:
            time.sleep(0.0005)

    def is_informed(self) -> bool:
        """Whether this process has been running, and has heard from the others since any pause."""
        return time.monotonic() - self._informed_at < self._timeout / 2

    def knock(self) -> None:
        self._is_knocking = True
        self._news.set()

    def take_knocks(self) -> list[Member]:
        keys = self._knocks()
        members = [Member(*json.loads(self.store.get(key))) for key in keys]
        for key in keys:
            self.store.delete_key(key)
        return members

    def first_peer(self) -> Peer | None:
        peers = list(self._peers.values())
        return next((peer for peer in peers if peer.record.get("view") and not peer.is_doubtful()), None)

    def _knocks(self) -> list[str]:
        assert self.term is not None
        vacant = set(range(self._size)) - {member.slot for member in self.term.view.members}
        return [key for slot in sorted(vacant) if self.store.check([key := f"knock/{slot}"])]

    def _run(self) -> None:
        clock, work = time.monotonic(), time.process_time()
        while not self._has_left:
            is_full = self.term is not None and len(self.term.view.members) == self._size
            self._news.wait(self._tick if is_full else self._tick / 5)
            self._news.clear()
            gap, worked = time.monotonic() - clock, time.process_time() - work
            if gap > self._timeout / 2 and worked < gap / 10:
                for peer in self._peers.values():
                    peer.was_heard = False
            clock, work = clock + gap, work + worked
            has_heard_all = all(peer.was_heard for peer in self._peers.values())
            # Time in which this thread did not run is no evidence against anyone.
            losses = {each: peer.loss_after(min(gap, 2 * self._tick)) for each, peer in self._peers.items()}
            with self._changed:
                term = self.term
                if term is None:
                    self._look_on(losses)
                else:
                    self._deliberate(term, losses)
                self._informed_at = clock if has_heard_all else self._informed_at
                self._publish()
                self._changed.notify_all()
            while term is not None and term.alarm.is_set() and term.on_alarm:
                term.on_alarm.pop()()
            if self.term is not None and self.term.view.members[0] == self.me and self._knocks():
                self.on_knock()
        self._publish()

    def _look_on(self, losses: dict[str, Loss | None]) -> None:
        assert self.seen is not None
        views = (View.from_json(peer.record["view"]) for peer in self._peers.values() if peer.record.get("view"))
        latest = max((self.seen, *views), key=lambda view: view.generation)
        if self.me.id in latest.ids:
            self._begin(latest)
        elif latest is self.seen and all(losses.values()):
            self._quit(False, "the job that it was to join has ended")
        else:
            self.seen = latest
            self._watch(latest.members)
        knock = (f"knock/{self.me.slot}", json.dumps(self.me)) if self._is_knocking else None
        for peer in (peer for peer in self._peers.values() if peer.knock != knock):
            peer.knock = knock
            peer.look_now()

    def _deliberate(self, term: Term, observed: dict[str, Loss | None]) -> None:
        view = term.view
        peers = {each: peer for each, peer in self._peers.items() if each not in term.losses}
        if peers and all(peer.is_dead and not peer.was_heard for peer in peers.values()):
            self._quit(True, "it was frozen, and the others have ended meanwhile")
        for each, peer in peers.items():
            if each not in term.losses and (decided := self._heed(term, peer)):
                self._begin(decided)
                return
        if self.me.id in term.losses:
            self._quit(True, "it was evicted")
        for each, loss in observed.items():
            if loss is not None:
                term.losses.setdefault(each, loss)
        if not (term.losses or term.alarm.is_set()):
            return
        term.alarm.set()
        own = self._proposal(term)
        if self._published.get("proposal") != own:
            self._news.set()  # The others may decide by it, so it is published first.
            for peer in peers.values():
                peer.look_now()
            return
        kept = tuple(member for member in view.members if member.id not in term.losses)
        records = {each.id: self._published if each == self.me else peers[each.id].record for each in kept}
        proposals = {each: record.get("proposal") or {} for each, record in records.items()}
        if all((each.get("view"), each.get("losses")) == (view.name, own["losses"]) for each in proposals.values()):
            members = kept + tuple(Member(*each) for each in proposals[kept[0].id]["joining"] if not term.losses)
            results = {each: proposal["results"] for each, proposal in proposals.items()}
            founders = sum(member in kept for member in view.members[: view.founders])
            division = view.division_by(term.losses) if self._may_divide else None
            divisions = () if len(members) == self._size else (*view.divisions, *filter(None, [division]))
            has_quorum = own["has_quorum"] or division is not None
            self._begin(View(view.generation + 1, members, founders, has_quorum, own["losses"], results, divisions))

    def _heed(self, term: Term, peer: Peer) -> View | None:
        """Takes in what a peer says. Returns the next view, if it has decided on one with this worker."""
        record, view = peer.record, term.view
        if not record.get("view") or record["view"]["generation"] < view.generation:
            return None
        proposal = record.get("proposal")
        if record["name"] != view.name:
            theirs = View.from_json(record["view"])
            if self.me.id in theirs.ids and theirs.generation > view.generation:
                return theirs
            if self.me.id not in theirs.ids and theirs.has_quorum and (view.name, True) not in theirs.divisions:
                self._quit(True, "the others have gone on without it")
            term.losses[peer.member.id] = Loss.CUT_OFF
        elif proposal and self.me.id in proposal["losses"] and not proposal["has_quorum"]:
            term.losses[peer.member.id] = Loss.CUT_OFF
        elif proposal:
            term.losses |= {each: max(loss, term.losses.get(each, 0)) for each, loss in proposal["losses"].items()}
            term.alarm.set()
        return None

    def _proposal(self, term: Term) -> dict[str, Any]:
        return {
            "view": term.view.name,
            "losses": {each: int(loss) for each, loss in term.losses.items()},
            "has_quorum": term.view.is_quorum_without(term.losses),
            "results": term.results,
            "joining": list(map(list, term.joining)),
        }

    def _begin(self, view: View) -> None:
        earlier, self.term, self._is_knocking = self.term, Term(view), False
        if earlier is not None:
            earlier.next = self.term
            earlier.alarm.set()
            self.term.losses = {each: loss for each, loss in earlier.losses.items() if each in view.ids}
        self._watch(view.members)
        self._news.set()

    def _watch(self, members: Iterable[Member]) -> None:
        wanted = {member.id: member for member in members if member != self.me}
        for each in self._peers.keys() - wanted.keys():
            self._peers[each].stop()
        self._peers = {
            each: self._peers.get(each) or Peer(member, self._timeout, self._pause, self._news.set)
            for each, member in wanted.items()
        }

    def _pause(self) -> float:
        term = self.term
        is_hasty = self._is_knocking if term is None else term.alarm.is_set() or term is self._expects_news_in
        return _HASTY_SECONDS * len(self._peers) if is_hasty else self._tick

    def _publish(self) -> None:
        record: dict[str, Any] = {"id": self.me.id, "has_left": self._has_left}
        if (term := self.term) is not None:
            is_known = self._published.get("name") == term.view.name
            record |= {"name": term.view.name, "view": self._published["view"] if is_known else term.view.to_json()}
            if term.alarm.is_set() and self.me.id not in term.losses:
                record["proposal"] = self._proposal(term)
        if record != self._published:
            self._published = record
            self.store.set(RECORD, json.dumps(record))
