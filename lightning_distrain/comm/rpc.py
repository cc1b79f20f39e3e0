"""Requests and replies between two workers, which do not hold up any other worker."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.handle import CallQueue, Result
from lightning_distrain.comm.instruments import STATS_BYTES
from lightning_distrain.comm.transport import Transport
from lightning_distrain.membership.elastic.process_groups import close_connections

_REQUEST, _REPLY = range(2)
# Whoever waits for the thread enforces the timeout. An idle server needs none.
_FOR_EVER = timedelta(days=20)
_JOIN_SECONDS = 0.1


class Rpc:
    """Sends and answers requests of plain data, on a gloo group of its own. One thread sends this worker's requests in
    order, and for each other worker one thread answers its requests."""

    def __init__(self, comm: Communicator, timeout: float, answer: Callable[[int, Any], Any]) -> None:
        """Start the server threads, which may call ``answer(sender, request)`` concurrently."""
        self._comm, self._timeout, self._answer = comm, timeout, answer
        self._group = comm.job.groups.lease("gloo", timeout, comm.subgroups)
        self._transport = Transport(comm.job, self._group, comm.ranks, timeout, comm.instruments)
        self._all_stats = comm.instruments.all_stats
        self._peers = [rank for rank in comm.ranks if rank != comm.rank and self._group is not None]
        self._queue = CallQueue()
        self._servers = [
            threading.Thread(target=self._serve, args=(peer,), name="distrain-server", daemon=True)
            for peer in self._peers
        ]
        for server in self._servers:
            server.start()

    @property
    def bytes_sent(self) -> int:
        return self._transport.bytes_sent

    def submit(self, call: Callable[[], Result]) -> "Future[Result]":
        future = self._queue.submit(call)
        self._comm.instruments.stopwatch.note_flight(lambda: future.done() or self._transport.is_given_up)
        return future

    def wait(self, future: "Future[Result]", label: str) -> Result:
        return self._comm.job.guard(lambda: self._transport.wait_for(future, label))

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Send each rank its request, and return the replies by rank. Call it only inside a submitted call."""
        own = self._transport.rank
        asked = [rank for rank in requests if rank != own]
        sending = [work for rank in asked for work in self._send(requests[rank], rank, _REQUEST)]
        replies = {own: self._answer(own, requests[own])} if own in requests else {}
        _wait(sending)
        for rank in asked:
            failure, replies[rank] = self._receive(rank, _REPLY)
            if failure is not None:
                raise RuntimeError(f"the server on worker {rank} failed with {failure}")
        return replies

    def close(self) -> None:
        """Stop the servers and release the group. Call it only when no worker has a request left."""

        def take_leave() -> None:
            _wait([work for peer in self._peers for work in self._send(None, peer, _REQUEST)])
            for server in self._servers:
                server.join()

        self._transport.wait_for(self.submit(take_leave), "the closing of the servers")
        self._queue.close()
        self._comm.job.groups.release(self._group, "gloo", self._timeout, self._comm.subgroups)

    def abort(self) -> None:
        """Close the group's connections, which wakes the threads that wait on them."""
        if self._group is not None:
            close_connections(self._group)
        self._queue.close()
        for server in self._servers:
            server.join(_JOIN_SECONDS)

    def _serve(self, peer: int) -> None:
        # A lost connection is reported by the worker that next asks on it.
        with suppress(RuntimeError, ValueError):
            while (request := self._receive(peer, _REQUEST)) is not None:
                try:
                    reply: tuple[str | None, Any] = None, self._answer(peer, request)
                except Exception as error:
                    reply = f"{type(error).__name__}: {error}", None
                _wait(self._send(reply, peer, _REPLY))

    def _send(self, value: object, peer: int, tag: int) -> list[dist.Work | None]:
        tensors: list[Tensor] = []
        text = wire.dumps(value, tensors)
        stats = self._all_stats.received[self._transport.rank] = self._all_stats.own
        parts = [wire.byte_tensor(len(text).to_bytes(8, "little") + stats), wire.byte_tensor(text), *tensors]
        self._transport.count("a message to a server", sum(map(len, parts)))
        return [dist.isend(part, peer, self._group, tag) for part in parts]

    def _receive(self, peer: int, tag: int) -> Any:
        def fetch(length: int) -> Tensor:
            buffer = torch.empty(length, dtype=torch.uint8, device="cpu")
            _wait([dist.irecv(buffer, peer, self._group, tag)])
            return buffer

        opening = fetch(8 + STATS_BYTES).numpy().tobytes()
        length, self._all_stats.received[peer] = int.from_bytes(opening[:8], "little"), opening[8:]
        return wire.loads(fetch(length).numpy().tobytes(), fetch)


def _wait(works: list[dist.Work | None]) -> None:
    for work in works:
        if work is not None:
            work.wait(_FOR_EVER)
