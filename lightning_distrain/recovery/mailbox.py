"""An ordered stream of messages to a worker that is not in the job yet, through the store that it serves."""

import itertools
import queue
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_distrain.comm import wire
from lightning_distrain.membership.elastic.heartbeat import store_of
from lightning_distrain.membership.elastic.view import Member

_CHUNK_BYTES = 1 << 20
_MORE, _LAST = b"+", b"."
_CONNECT = timedelta(seconds=30)


class Outbox:
    """Sends in a thread, so the caller never waits for the link."""

    def __init__(self, receiver: Member, name: str) -> None:
        self._queued = self._sent = 0
        self._messages: queue.SimpleQueue[tuple[object, int] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(receiver, name), name="distrain-outbox", daemon=True).start()

    @property
    def backlog(self) -> int:
        """The bytes that are waiting for the link."""
        return max(0, self._queued - self._sent)

    def send(self, message: object, size: int = 0) -> None:
        """Queue plain data of about ``size`` bytes. The caller must not change it afterwards."""
        self._queued += size
        self._messages.put((message, size))

    def close(self) -> None:
        """End the stream after the messages so far."""
        self._messages.put(None)

    def _run(self, receiver: Member, name: str) -> None:
        with suppress(RuntimeError, OSError):
            store, keys = store_of(receiver, _CONNECT), (f"{name}/{number}" for number in itertools.count())
            with suppress(TypeError):  # An optimizer's state is not plain data, so the stream ends early.
                while entry := self._messages.get():
                    data, before = wire.dumps(entry[0]), self._sent
                    for start in range(0, len(data), _CHUNK_BYTES):
                        end = start + _CHUNK_BYTES
                        store.set(next(keys), (_MORE if end < len(data) else _LAST) + data[start:end])  # type: ignore[arg-type]
                        self._sent = before + min(end, entry[1])
                    self._sent = before + entry[1]
                    del entry, data
            store.set(last := next(keys), "")
            store.check([last])  # A set does not wait for the store.


class Inbox:
    def __init__(self, store: dist.Store, name: str) -> None:
        self.has_ended = False
        self._store, self._name, self._number = store, name, 0
        self._chunks: list[bytes] = []

    def take(self) -> Any:
        """Return the next message, or None if it has not arrived yet."""
        while not self.has_ended and self._store.check([key := f"{self._name}/{self._number}"]):
            chunk, self._number = self._store.get(key), self._number + 1
            self._store.delete_key(key)
            self.has_ended = not chunk
            self._chunks.append(chunk[1:])
            if chunk.startswith(_LAST):
                data, self._chunks = b"".join(self._chunks), []
                return wire.loads(data)
        return None
