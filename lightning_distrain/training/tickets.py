"""Deals an epoch's batches to whichever worker asks next, each batch once."""

import itertools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from lightning_distrain.cluster.noticeboard import Noticeboard
from lightning_distrain.training.reducer import Reducer

_ANNOUNCEMENT = 1 << 40


class Tickets:
    """A ticket is a batch's place in one process's order. A counter in the job's store says which is next.

    Tickets are claimed an accumulation window at a time. Each worker's come in ascending order.
    """

    def __init__(self, board: Noticeboard, key: str, window: int, timeout: float, reducer: Reducer) -> None:
        self.claimed: deque[int] = deque()
        """This worker's, that it has not trained on yet. A loader may have read ahead."""
        self.requests: dict[int, set[str]] = {}
        """For all workers to heed at a ticket, which none has passed when it learns of them."""
        self._board, self._key, self._window, self._timeout = board, key, window, timeout
        self._reducer = reducer
        self._announced: set[str] = set()
        self._announcements = self._top = 0
        self.start_from([], 0)

    def start_from(self, left_over: list[int], start: int) -> None:
        """The tickets to deal are those that are ``left_over``, and all from ``start`` on."""
        self._start = start + -start % self._window
        self._left_over = sorted({*left_over, *range(start, self._start)})
        by_window = itertools.groupby(self._left_over, lambda ticket: ticket // self._window)
        self._first_windows = [list(window) for _, window in by_window]

    def __iter__(self) -> Iterator[int]:
        """Without end: the sampler knows where the data ends."""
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
        unclaimed = [ticket for ticket in states[0]["left_over"] if ticket >= top]
        claimed = [ticket for state in states for ticket in state["claimed"]]
        self.start_from(claimed + unclaimed, max(top, states[0]["start"]))

    def _claim(self) -> list[int]:
        """A request raises the counter's high part too, so whoever claims a later ticket learns of it."""
        news = self._reducer.requests - self._announced

        def ask(store: dist.Store) -> str:
            count, number = divmod(store.add(self._key, 1 + _ANNOUNCEMENT * bool(news)), _ANNOUNCEMENT)
            if news:
                store.set(f"{self._key}/{count}", json.dumps([self._window_at(number - 1)[0], sorted(news)]))
            unread = range(self._announcements + 1, count + 1)
            return json.dumps([number - 1, [json.loads(store.get(f"{self._key}/{index}")) for index in unread]])

        number, announcements = json.loads(self._board.insist("the claim of a batch", ask, self._timeout))
        self._announcements += len(announcements)
        for ticket, requests in announcements:
            self._announced.update(requests)
            self.requests.setdefault(ticket, set()).update(requests)
        return self._window_at(number)

    def _window_at(self, number: int) -> list[int]:
        if number < len(self._first_windows):
            return self._first_windows[number]
        first = self._start + (number - len(self._first_windows)) * self._window
        return list(range(first, first + self._window))
