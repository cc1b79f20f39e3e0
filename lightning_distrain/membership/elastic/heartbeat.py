"""Watches one other worker through the store that it serves.

A store answers from a thread that needs no interpreter lock. So a worker answers whatever it is computing, and only one
that is frozen or cut off stays silent.
"""

import json
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_distrain.membership import rendezvous, routes
from lightning_distrain.membership.elastic.view import Loss, Member
from lightning_distrain.membership.routes import Line

RECORD, JOIN_REQUESTS = "record", "join requests"
REQUEST_SECONDS = 0.25
_FOR_EVER = timedelta(days=20)
_RETRY_SECONDS = 0.05
_LOOKUP_SECONDS = 30
"""Extra time for a first connection. torch looks each address up in DNS, and gateways open many streams at once."""


def store_of(member: Member, timeout: timedelta = _FOR_EVER) -> dist.Store:
    return rendezvous.client_of(*routes.current().endpoint(member.address, member.port), timeout)


class HeartbeatMonitor:
    def __init__(self, member: Member, timeout: float, pause: Callable[[], float], on_news: Callable[[], None]) -> None:
        """Start watching ``member``. ``pause()`` returns the seconds between two reads of its record."""
        self.member = member
        self.record: dict[str, Any] = {}
        self.is_dead = False
        self.silence = 0.0
        self.was_heard = True
        """Whether the member has answered since the quorum manager last cleared this."""
        self.join_request: str | None = None
        """A line to add to the member's ``JOIN_REQUESTS`` again and again."""
        self.outbox: deque[tuple[str, str]] = deque()
        """Keys and values to write to the member's store once."""
        self._timeout, self._pause, self._on_news = timeout, pause, on_news
        self._is_reachable = self._has_called_again = False
        self._wake, self._alarm = socket.socketpair()
        self._wake.setblocking(False)
        self._threads: list[threading.Thread] = []
        self._line: Line | None = None
        self._watcher: threading.Thread | None = None
        self._call()

    def loss_after(self, seconds: float) -> Loss | None:
        """Add to the silence, and return the loss, if any. Reconnect halfway, to tell frozen from cut off."""
        if self.is_dead or self._has_hung_up():
            self.is_dead = True
            return Loss.DEAD
        self.silence += seconds
        if self.silence > self._timeout / 2 and not self._has_called_again:
            self._has_called_again, self._is_reachable = True, False
            self._call()
        is_being_met = (self._is_reachable or routes.current().is_encrypted) and not self.record
        if self.silence <= self._timeout + _LOOKUP_SECONDS * is_being_met:
            return None
        return Loss.FROZEN if self._is_reachable else Loss.CUT_OFF

    def is_doubtful(self) -> bool:
        return self.is_dead or self._watcher is None or self.silence > self._timeout / 2

    def look_now(self) -> None:
        with suppress(OSError):
            self._alarm.send(b"!", socket.MSG_DONTWAIT)

    def stop(self) -> None:
        self._watcher = None
        self._alarm.close()

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _has_hung_up(self) -> bool:
        """Return whether the idle connection has closed. The watching thread may be stuck in the store's client."""
        return self._line is not None and self._line.has_ended()

    def _call(self) -> None:
        self._watcher = threading.Thread(target=self._watch, name="distrain-heartbeat", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), self._watcher]
        self._watcher.start()

    def _watch(self) -> None:
        is_first_try = True
        while self._watcher is threading.current_thread() and not self.is_dead:
            try:
                line = routes.current().line(self.member.address, self.member.port, self._timeout / 4)
                with line.connection:
                    self._line, self._is_reachable = line, is_first_try
                    self._listen(line)
            except (ConnectionRefusedError, ConnectionResetError):
                self.is_dead = True
                self._on_news()
            except (OSError, RuntimeError):
                self._is_reachable &= not routes.current().is_encrypted  # The link has broken, not the worker.
                threading.Event().wait(_RETRY_SECONDS)
            is_first_try = False

    def _listen(self, line: Line) -> None:
        store, poller = store_of(self.member, timedelta(seconds=self._timeout)), select.poll()
        poller.register(line.connection, select.POLLIN)
        poller.register(self._wake, select.POLLIN)
        store.set_timeout(_FOR_EVER)
        text, requested_at = b"", 0.0
        while self._watcher is threading.current_thread():
            if self.join_request is not None and time.monotonic() - requested_at > REQUEST_SECONDS:
                store.append(JOIN_REQUESTS, self.join_request)  # type: ignore[attr-defined]
                requested_at = time.monotonic()
            for entry in (sent := list(self.outbox)):
                store.set(*entry)
            earlier, text = text, store.get(RECORD)
            for entry in sent:
                with suppress(ValueError):
                    self.outbox.remove(entry)
            if text != earlier:
                record = json.loads(text)
                if record["id"] != self.member.id or record.get("has_left"):
                    raise ConnectionResetError
                self.record = record
            self.silence, self.was_heard, self._has_called_again = 0.0, True, False
            if text != earlier:
                self._on_news()
            if line.connection.fileno() in dict(poller.poll(1000 * self._pause())):
                raise ConnectionResetError if line.has_ended() else ConnectionAbortedError
            with suppress(BlockingIOError):
                self._wake.recv(4096)
