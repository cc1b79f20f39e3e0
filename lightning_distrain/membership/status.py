"""Answers ``distrain status`` and ``distrain stop`` on worker 0, through the store that it serves."""

import json
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_distrain.membership import routes
from lightning_distrain.tunnel.client import host_name

QUESTIONS, ANSWER, STOP, SEEN = "status/questions", "status/answer", "status/stop", "status/seen"
_POLL_SECONDS = 0.5
_FAREWELL_SECONDS = 2.0
_EVENTS_KEPT = 10


class Whereabouts(NamedTuple):
    """Where a worker runs."""

    host: int
    host_name: str
    address: str
    device: str


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


class Status:
    """What the job tells of itself. A thread looks for questions, and computes nothing unless there is one."""

    def __init__(self, roster: Callable[[], list[Whereabouts]]) -> None:
        self.training: Callable[[], dict[str, Any]] = dict
        """Returns the figures of the model that is training."""
        self.stop: Callable[[], None] | None = None
        """Has the job stop with a checkpoint. None while it cannot."""
        self.round_trips: dict[int, float] = {}
        """The seconds from each host to worker 0's and back, as measured at the start."""
        self.was_asked_to_stop = False
        self._roster = roster
        self._events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)
        self._checkpoint: dict[str, Any] | None = None
        self._answered = self._stops = 0
        self._is_closed = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def cause_of_stop(self) -> str:
        return "`distrain stop`" if self.was_asked_to_stop else "a signal"

    def note_event(self, text: str) -> None:
        self._events.append({"time": time.time(), "text": text})

    def note_checkpoint(self, path: object) -> None:
        host = next((each.host_name for each in self._roster()), host_name())
        self._checkpoint = {"time": time.time(), "path": str(path), "host": host}

    def serve(self, store: dist.Store) -> None:
        self._thread = threading.Thread(target=self._run, args=(store,), name="distrain-status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        if self._thread is not None:
            self._thread.join(_FAREWELL_SECONDS + _POLL_SECONDS)

    def _run(self, store: dist.Store) -> None:
        with suppress(dist.DistError):
            while not self._is_closed.wait(_POLL_SECONDS):
                if (asked := store.add(QUESTIONS, 0)) > self._answered:
                    if (stops := store.add(STOP, 0)) > self._stops and (stop := self.stop) is not None:
                        self.was_asked_to_stop, self._checkpoint = True, None
                        stop()
                    self._stops = stops
                    self._answer(store, asked, "stopping" if self.was_asked_to_stop else None)
            if self.was_asked_to_stop:  # The command is waiting to hear of the checkpoint.
                self._answer(store, self._answered, "ended")
                deadline = time.monotonic() + _FAREWELL_SECONDS
                while not store.check([SEEN]) and time.monotonic() < deadline:
                    time.sleep(0.02)

    def _answer(self, store: dist.Store, asked: int, state: str | None) -> None:
        with suppress(RuntimeError):  # The training thread has changed a dictionary meanwhile, so try again later.
            status = {"state": "starting", "step": 0, "step_seconds": None, "losses": {}, "setting": None}
            status |= self.training() | {"time": time.time(), "checkpoint": self._checkpoint}
            status |= {"hosts": _hosts(self._roster(), status.pop("figures", {}), self.round_trips)}
            status["events"] = list(self._events)
            store.set(ANSWER, json.dumps([asked, status | ({"state": state} if state else {})]))
            self._answered = asked


def _hosts(workers: list[Whereabouts], figures: Any, round_trips: dict[int, float]) -> list[dict[str, Any]]:
    """Return a row for each host. ``figures`` has those of training, by host."""
    linked, is_encrypted, rows = routes.current().hosts(), routes.current().is_encrypted, []
    for host, worker in {each.host: each for each in workers}.items():
        link = linked.get(worker.address, {})
        row = {"name": worker.host_name, "address": link.get("address") if is_encrypted else worker.address}
        row["devices"] = dict(Counter(each.device for each in workers if each.host == host))
        row |= {"samples_per_second": None, "sent_bytes_per_second": None} | figures.get(host, {})
        round_trip = link.get("round_trip") if is_encrypted else round_trips.get(host) or None
        rows.append(row | {"round_trip_seconds": round_trip, "relay": link.get("relay")})
    return rows
