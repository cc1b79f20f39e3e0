"""Deals an epoch's batches to whichever worker asks next, each batch once."""

import itertools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from lightning_distrain.comm.signals import Signals
from lightning_distrain.membership.job import Job

_ANNOUNCEMENT = 1 << 40


class BatchQueue:
    """Hands out batch indices, which number the batches in a single process's order, from a counter in the job's store.

    A worker claims one accumulation window of indices at a time, and gets its indices in ascending order.
    """

    def __init__(self, job: Job, key: str, window: int, timeout: float, signals: Signals) -> None:
        self.claimed: deque[int] = deque()
        """The indices that this worker has claimed but not trained on yet. A loader may have read ahead."""
        self.requests: dict[int, set[str]] = {}
        """The requests that all workers must act on, by batch index. A worker learns of one before it passes it."""
        self._job, self._key, self._window, self._timeout = job, key, window, timeout
        self._signals = signals
        self._announced: set[str] = set()
        self._announcements: list[str] = []
        self._top = self.heeded = 0
        self.start_from([], 0)

    def start_from(self, left_over: list[int], start: int) -> None:
        """Set the indices to hand out: first those in ``left_over``, then all from ``start`` on."""
        self._start = start + -start % self._window
        self._left_over = sorted({*left_over, *range(start, self._start)})
        by_window = itertools.groupby(self._left_over, lambda index: index // self._window)
        self._first_windows = [list(window) for _, window in by_window]

    def __iter__(self) -> Iterator[int]:
        """Yield this worker's indices, claiming more without end. Only the sampler knows where the data ends."""
        yield from list(self.claimed)
        while True:
            window = self._claim()
            self.claimed.extend(window)
            self._top = window[-1] + 1
            yield from window

    def state(self) -> dict[str, Any]:
        return {"claimed": list(self.claimed), "top": self._top, "left_over": self._left_over, "start": self._start}

    def resume(self, states: list[dict[str, Any]]) -> None:
        top = max(state["top"] for state in states)
        unclaimed = [index for index in states[0]["left_over"] if index >= top]
        claimed = [index for state in states for index in state["claimed"]]
        self.start_from(claimed + unclaimed, max(top, states[0]["start"]))

    def take_requests(self, index: int) -> set[str]:
        requests = self.requests.pop(index, set())
        self._announced -= requests
        return requests

    @property
    def heard(self) -> int:
        """How many announcements of requests this worker has read."""
        return len(self._announcements)

    def note_meeting(self, heard: int) -> None:
        """Record that all workers have acted on the first ``heard`` announcements."""
        self.heeded = heard
        self._announced.clear()

    def place(self) -> dict[str, Any]:
        """Return the state that a joiner passes to ``join``."""
        requests = {index: sorted(each) for index, each in self.requests.items()}
        return self.state() | {
            "key": self._key,
            "announcements": self._announcements,
            "requests": requests,
            "heeded": self.heeded,
        }

    def join(self, place: dict[str, Any]) -> None:
        self.start_from(place["left_over"], place["start"])
        self._key, self._announcements, self.heeded = place["key"], place["announcements"], place["heeded"]
        self.requests = {index: set(each) for index, each in place["requests"].items()}

    def _claim(self) -> list[int]:
        """Claim the next window of indices, and announce any new requests in the counter's high bits for all to see."""
        news = self._signals.pending - self._announced

        def ask(store: dist.Store) -> str:
            count, number = divmod(store.add(self._key, 1 + _ANNOUNCEMENT * bool(news)), _ANNOUNCEMENT)
            if news:
                store.set(f"{self._key}/{count}", json.dumps([self._window_at(number - 1)[0], sorted(news)]))
            unread = range(len(self._announcements) + 1, count + 1)
            return json.dumps([number - 1, [store.get(f"{self._key}/{index}").decode() for index in unread]])

        job = self._job
        answer = job.retry_on_reconfigure(lambda: job.store.require("the claim of a batch", ask, self._timeout))
        number, announcements = json.loads(answer)
        self._announcements += announcements
        entries = {f"{self._key}/{index}": text for index, text in enumerate(self._announcements, start=1)}
        counter = number + 1 + _ANNOUNCEMENT * len(entries)
        job.store.remember(self._key, number, entries | {self._key: str(counter)})
        self._announced |= news
        for index, requests in map(json.loads, announcements):
            self.requests.setdefault(index, set()).update(requests)
        return self._window_at(number)

    def _window_at(self, number: int) -> list[int]:
        if number < len(self._first_windows):
            return self._first_windows[number]
        first = self._start + (number - len(self._first_windows)) * self._window
        return list(range(first, first + self._window))
