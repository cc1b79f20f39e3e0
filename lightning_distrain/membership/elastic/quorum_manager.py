"""Runs the ``Quorum`` in a thread of its own, whatever the training loop is doing, and watches the other workers."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_distrain.membership.elastic.admission import Wish
from lightning_distrain.membership.elastic.heartbeat import JOIN_REQUESTS, RECORD, HeartbeatMonitor
from lightning_distrain.membership.elastic.quorum import Excluded, Generation, Observation, Quorum
from lightning_distrain.membership.elastic.view import Loss, Member, View

_LONGEST_TICK_SECONDS = 0.5
_HASTY_SECONDS = 0.004
_FEW_WORKERS = 8
_POSTING_SECONDS = 1.0
_LEAVING_SECONDS = 2.0
_REQUEST_KEPT_SECONDS = 10.0


class QuorumManager:
    def __init__(
        self,
        quorum: Quorum,
        store: dist.Store,
        size: int | None,
        timeout: float,
        quit_job: Callable[[bool, str], NoReturn],
    ) -> None:
        """``quit_job(was_member, cause)`` ends this process."""
        self.me, self.store, self._quorum = quorum.me, store, quorum
        self.on_join_request: Callable[[], None] = lambda: None
        self.choose: Callable[[Iterable[Member], View], list[Member]] = lambda *_: []
        """Returns which of the workers that ask to join this view may do so."""
        self._requests: dict[Member, tuple[Wish | None, float]] = {}
        self._wish: Wish | None = None
        self._size, self._timeout, self._quit = size, timeout, quit_job
        self._monitors: dict[str, HeartbeatMonitor] = {}
        self._wants_to_join = self._has_left = False
        self._published: dict[str, Any] = {}
        self._informed_at = time.monotonic()
        self._tick = min(_LONGEST_TICK_SECONDS, timeout / 10)
        """The time between checks. It is long, as each one stalls a busy host. Deaths and alarms do not wait for it."""
        self._expects_news_in: Generation | None = None
        self._changed = threading.Condition()
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="distrain-quorum", daemon=True)

    @property
    def generation(self) -> Generation | None:
        """The latest generation, or None until this worker is admitted."""
        return self._quorum.generation

    @property
    def view(self) -> View:
        """The latest view that this worker knows of."""
        return self._quorum.view

    def start(self) -> None:
        self._watch(self._quorum.view.members)
        self._publish()
        self._thread.start()

    def leave(self) -> None:
        if not self._has_left and self._thread.is_alive():
            self._has_left = True
            self._news.set()
            self._thread.join(2)
            monitors = list(self._monitors.values())
            self._watch([])
            # A thread that returns from a store's client while Python exits aborts the process.
            deadline = time.monotonic() + _LEAVING_SECONDS
            for monitor in monitors:
                monitor.join(deadline)

    def note_result(self, generation: Generation, subgroup: str) -> int | None:
        with self._changed:
            return self._quorum.note_result(generation, subgroup)

    def raise_alarm(self, generation: Generation, evict: Iterable[str] = (), joining: Iterable[Member] = ()) -> None:
        with self._changed:
            self._quorum.raise_alarm(generation, evict, joining)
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
        """Return whether this process has been running, and has heard from all others since any pause."""
        return time.monotonic() - self._informed_at < self._timeout / 2

    @property
    def wishes(self) -> dict[Member, Wish]:
        return {member: wish for member, (wish, _) in self._requests.items() if wish is not None}

    def request_to_join(self, wish: Wish | None) -> None:
        if not self._wants_to_join or wish != self._wish:
            self._wants_to_join, self._wish = True, wish
            self._news.set()

    def joiners(self) -> list[Member]:
        """Return the workers that are ready to join, and may."""
        ready = [member for member, (wish, _) in self._requests.items() if wish is None or wish.is_ready]
        return self.choose(ready, self._quorum.view)

    def first_monitor(self) -> HeartbeatMonitor | None:
        monitors = list(self._monitors.values())
        return next((monitor for monitor in monitors if monitor.record.get("view") and not monitor.is_doubtful()), None)

    def _read_join_requests(self) -> None:
        text, now = self.store.compare_set(JOIN_REQUESTS, "", "").decode(), time.monotonic()
        if text:
            self.store.compare_set(JOIN_REQUESTS, text, "")
        requests = {member: each for member, each in self._requests.items() if now - each[1] < _REQUEST_KEPT_SECONDS}
        for member, wish in map(json.loads, text.splitlines()):
            requests[Member(*member)] = wish and Wish(*wish), now
        self._requests = requests

    def _run(self) -> None:
        clock, work = time.monotonic(), time.process_time()
        while not self._has_left:
            is_full = self.generation is not None and len(self.generation.view.members) == self._size
            self._news.wait(self._tick if is_full or self._size is None else self._tick / 5)
            self._news.clear()
            gap, worked = time.monotonic() - clock, time.process_time() - work
            if gap > self._timeout / 2 and worked < gap / 10:
                for monitor in self._monitors.values():
                    monitor.was_heard = False
            clock, work = clock + gap, work + worked
            has_heard_all = all(monitor.was_heard for monitor in self._monitors.values())
            # Time in which this thread did not run does not count as the others' silence.
            losses = {each: monitor.loss_after(min(gap, 2 * self._tick)) for each, monitor in self._monitors.items()}
            with self._changed:
                generation = self.generation
                self._advance(losses)
                self._informed_at = clock if has_heard_all else self._informed_at
                self._publish()
                self._changed.notify_all()
            while generation is not None and generation.alarm.is_set() and generation.on_alarm:
                generation.on_alarm.pop()()
            if not is_full or self._requests:
                self._read_join_requests()
            if self.generation is not None and self.generation.view.members[0] == self.me and self.joiners():
                self.on_join_request()
        self._publish()

    def _advance(self, losses: dict[str, Loss | None]) -> None:
        observations = {
            each: Observation(monitor.record, losses[each], monitor.is_dead and not monitor.was_heard)
            for each, monitor in self._monitors.items()
        }
        try:
            self._quorum.advance(observations)
        except Excluded as cause:
            self._quit(self.generation is not None, str(cause))
        self._watch(self._quorum.view.members)
        is_waiting = self._wants_to_join and self.generation is None
        request = json.dumps([self.me, self._wish]) + "\n" if is_waiting else None
        for monitor in (monitor for monitor in self._monitors.values() if monitor.join_request != request):
            monitor.join_request = request
            monitor.look_now()

    def _publish(self) -> None:
        record = {"id": self.me.id, "has_left": self._has_left} | self._quorum.record()
        if record != self._published:
            self._published = record
            self.store.set(RECORD, json.dumps(record))
            self._news.set()  # This worker may decide by its own new record.
            for monitor in list(self._monitors.values()) if "proposal" in record else ():
                monitor.look_now()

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
            self._wants_to_join and (self._wish is None or self._wish.is_ready)
            if generation is None
            else generation.alarm.is_set() or generation is self._expects_news_in
        )
        # Every worker watches every other, so many workers must ask less often.
        crowding = max(1.0, len(self._monitors) / _FEW_WORKERS)
        usual = min(self._tick * crowding, self._timeout / 5)
        return min(usual, _HASTY_SECONDS * len(self._monitors) * crowding) if is_hasty else usual
