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

from lightning_distrain.membership.elastic.heartbeat import RECORD, HeartbeatMonitor
from lightning_distrain.membership.elastic.view import Loss, Member, View

_LONGEST_TICK_SECONDS = 0.5
_HASTY_SECONDS = 0.004
_POSTING_SECONDS = 1.0


class Generation:
    """The time for which one view holds."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.alarm = threading.Event()
        self.on_alarm: list[Callable[[], None]] = []
        self.results: dict[str, int] = {}
        self.losses: dict[str, int] = {}
        self.joining: list[Member] = []
        self.next: Generation | None = None


class QuorumManager:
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
        self.generation: Generation | None = None
        self.seen: View | None = None
        """Before this worker is admitted: the latest view of those that it wants to join."""
        self.on_join_request: Callable[[], None] = lambda: None
        self._size, self._timeout, self._quit = size, timeout, quit_job
        self._monitors: dict[str, HeartbeatMonitor] = {}
        self._wants_to_join = self._has_left = False
        self._published: dict[str, Any] = {}
        self._informed_at = time.monotonic()
        self._tick = min(_LONGEST_TICK_SECONDS, timeout / 10)
        """Without a spare core, each waking of a thread holds up all workers. Deaths and alarms need no tick."""
        self._expects_news_in: Generation | None = None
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
            monitors = list(self._monitors.values())
            self._watch([])
            for monitor in monitors:
                monitor.join(0.1)

    def note_result(self, generation: Generation, subgroup: str) -> int | None:
        """Counts a collective whose result this worker has. None if it is too late for that."""
        with self._changed:
            if generation.alarm.is_set():
                return None
            generation.results[subgroup] = generation.results.get(subgroup, 0) + 1
            return generation.results[subgroup]

    def raise_alarm(self, generation: Generation, evict: Iterable[str] = (), joining: Iterable[Member] = ()) -> None:
        with self._changed:
            if (current := self.generation) is not None and (evicted := set(evict) & set(current.view.ids)):
                current.losses |= dict.fromkeys(evicted, Loss.EVICTED)
                current.alarm.set()
            if not generation.alarm.is_set():
                generation.joining = list(joining)
                generation.alarm.set()
        self._news.set()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def expect_news(self) -> None:
        self._expects_news_in = self.generation
        for monitor in list(self._monitors.values()):
            monitor.look_now()

    def post(self, key: str, value: str) -> None:
        """Put an entry in the other workers' stores, and wait a moment for it to arrive."""
        monitors, deadline = list(self._monitors.values()), time.monotonic() + _POSTING_SECONDS
        for monitor in monitors:
            monitor.outbox.append((key, value))
            monitor.look_now()
        while any(monitor.outbox and not monitor.is_doubtful() for monitor in monitors) and time.monotonic() < deadline:
            time.sleep(0.0005)

    def is_informed(self) -> bool:
        """Whether this process has been running, and has heard from the others since any pause."""
        return time.monotonic() - self._informed_at < self._timeout / 2

    def join_request(self) -> None:
        self._wants_to_join = True
        self._news.set()

    def take_join_requests(self) -> list[Member]:
        keys = self._join_requests()
        members = [Member(*json.loads(self.store.get(key))) for key in keys]
        for key in keys:
            self.store.delete_key(key)
        return members

    def first_monitor(self) -> HeartbeatMonitor | None:
        monitors = list(self._monitors.values())
        return next((monitor for monitor in monitors if monitor.record.get("view") and not monitor.is_doubtful()), None)

    def _join_requests(self) -> list[str]:
        assert self.generation is not None
        vacant = set(range(self._size)) - {member.slot for member in self.generation.view.members}
        return [key for slot in sorted(vacant) if self.store.check([key := f"knock/{slot}"])]

    def _run(self) -> None:
        clock, work = time.monotonic(), time.process_time()
        while not self._has_left:
            is_full = self.generation is not None and len(self.generation.view.members) == self._size
            self._news.wait(self._tick if is_full else self._tick / 5)
            self._news.clear()
            gap, worked = time.monotonic() - clock, time.process_time() - work
            if gap > self._timeout / 2 and worked < gap / 10:
                for monitor in self._monitors.values():
                    monitor.was_heard = False
            clock, work = clock + gap, work + worked
            has_heard_all = all(monitor.was_heard for monitor in self._monitors.values())
            # Time in which this thread did not run is no evidence against anyone.
            losses = {each: monitor.loss_after(min(gap, 2 * self._tick)) for each, monitor in self._monitors.items()}
            with self._changed:
                generation = self.generation
                if generation is None:
                    self._look_on(losses)
                else:
                    self._deliberate(generation, losses)
                self._informed_at = clock if has_heard_all else self._informed_at
                self._publish()
                self._changed.notify_all()
            while generation is not None and generation.alarm.is_set() and generation.on_alarm:
                generation.on_alarm.pop()()
            if self.generation is not None and self.generation.view.members[0] == self.me and self._join_requests():
                self.on_join_request()
        self._publish()

    def _look_on(self, losses: dict[str, Loss | None]) -> None:
        assert self.seen is not None
        views = (
            View.from_json(monitor.record["view"]) for monitor in self._monitors.values() if monitor.record.get("view")
        )
        latest = max((self.seen, *views), key=lambda view: view.generation)
        if self.me.id in latest.ids:
            self._begin(latest)
        elif latest is self.seen and all(losses.values()):
            self._quit(False, "the job that it was to join has ended")
        else:
            self.seen = latest
            self._watch(latest.members)
        join_request = (f"knock/{self.me.slot}", json.dumps(self.me)) if self._wants_to_join else None
        for monitor in (monitor for monitor in self._monitors.values() if monitor.join_request != join_request):
            monitor.join_request = join_request
            monitor.look_now()

    def _deliberate(self, generation: Generation, observed: dict[str, Loss | None]) -> None:
        view = generation.view
        monitors = {each: monitor for each, monitor in self._monitors.items() if each not in generation.losses}
        if monitors and all(monitor.is_dead and not monitor.was_heard for monitor in monitors.values()):
            self._quit(True, "it was frozen, and the others have ended meanwhile")
        for each, monitor in monitors.items():
            if each not in generation.losses and (decided := self._heed(generation, monitor)):
                self._begin(decided)
                return
        if self.me.id in generation.losses:
            self._quit(True, "it was evicted")
        for each, loss in observed.items():
            if loss is not None:
                generation.losses.setdefault(each, loss)
        if not (generation.losses or generation.alarm.is_set()):
            return
        generation.alarm.set()
        own = self._proposal(generation)
        if self._published.get("proposal") != own:
            self._news.set()  # The others may decide by it, so it is published first.
            for monitor in monitors.values():
                monitor.look_now()
            return
        kept = tuple(member for member in view.members if member.id not in generation.losses)
        records = {each.id: self._published if each == self.me else monitors[each.id].record for each in kept}
        proposals = {each: record.get("proposal") or {} for each, record in records.items()}
        if all((each.get("view"), each.get("losses")) == (view.name, own["losses"]) for each in proposals.values()):
            members = kept + tuple(Member(*each) for each in proposals[kept[0].id]["joining"] if not generation.losses)
            results = {each: proposal["results"] for each, proposal in proposals.items()}
            founders = sum(member in kept for member in view.members[: view.founders])
            division = view.division_by(generation.losses) if self._may_divide else None
            divisions = () if len(members) == self._size else (*view.divisions, *filter(None, [division]))
            has_quorum = own["has_quorum"] or division is not None
            self._begin(View(view.generation + 1, members, founders, has_quorum, own["losses"], results, divisions))

    def _heed(self, generation: Generation, monitor: HeartbeatMonitor) -> View | None:
        """Takes in what a peer says. Returns the next view, if it has decided on one with this worker."""
        record, view = monitor.record, generation.view
        if not record.get("view") or record["view"]["generation"] < view.generation:
            return None
        proposal = record.get("proposal")
        if record["name"] != view.name:
            theirs = View.from_json(record["view"])
            if self.me.id in theirs.ids and theirs.generation > view.generation:
                return theirs
            if self.me.id not in theirs.ids and theirs.has_quorum and (view.name, True) not in theirs.divisions:
                self._quit(True, "the others have gone on without it")
            generation.losses[monitor.member.id] = Loss.CUT_OFF
        elif proposal and self.me.id in proposal["losses"] and not proposal["has_quorum"]:
            generation.losses[monitor.member.id] = Loss.CUT_OFF
        elif proposal:
            generation.losses |= {
                each: max(loss, generation.losses.get(each, 0)) for each, loss in proposal["losses"].items()
            }
            generation.alarm.set()
        return None

    def _proposal(self, generation: Generation) -> dict[str, Any]:
        return {
            "view": generation.view.name,
            "losses": {each: int(loss) for each, loss in generation.losses.items()},
            "has_quorum": generation.view.is_quorum_without(generation.losses),
            "results": generation.results,
            "joining": list(map(list, generation.joining)),
        }

    def _begin(self, view: View) -> None:
        earlier, self.generation, self._wants_to_join = self.generation, Generation(view), False
        if earlier is not None:
            earlier.next = self.generation
            earlier.alarm.set()
            self.generation.losses = {each: loss for each, loss in earlier.losses.items() if each in view.ids}
        self._watch(view.members)
        self._news.set()

    def _watch(self, members: Iterable[Member]) -> None:
        wanted = {member.id: member for member in members if member != self.me}
        for each in self._monitors.keys() - wanted.keys():
            self._monitors[each].stop()
        self._monitors = {
            each: self._monitors.get(each) or HeartbeatMonitor(member, self._timeout, self._pause, self._news.set)
            for each, member in wanted.items()
        }

    def _pause(self) -> float:
        generation = self.generation
        is_hasty = (
            self._wants_to_join
            if generation is None
            else generation.alarm.is_set() or generation is self._expects_news_in
        )
        return _HASTY_SECONDS * len(self._monitors) if is_hasty else self._tick

    def _publish(self) -> None:
        record: dict[str, Any] = {"id": self.me.id, "has_left": self._has_left}
        if (generation := self.generation) is not None:
            is_known = self._published.get("name") == generation.view.name
            record |= {
                "name": generation.view.name,
                "view": self._published["view"] if is_known else generation.view.to_json(),
            }
            if generation.alarm.is_set() and self.me.id not in generation.losses:
                record["proposal"] = self._proposal(generation)
        if record != self._published:
            self._published = record
            self.store.set(RECORD, json.dumps(record))
