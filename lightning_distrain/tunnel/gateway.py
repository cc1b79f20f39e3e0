"""A host's gateway. It lets this host's workers connect to other hosts' workers as if those were on loopback.

It is a process of its own, so it answers whatever the workers are computing, and outlives any one of them.
"""

import asyncio
import json
import math
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_distrain.tunnel.frames import Frame, Hello, Kind
from lightning_distrain.tunnel.link import Link
from lightning_distrain.tunnel.peers import Peers
from lightning_distrain.tunnel.stream import Stream
from lightning_distrain.tunnel.tasks import Tasks

LOOPBACK = "127.0.0.1"
OPENED, ENDED = b"+", b"-"
"""What a watching connection reads when the other gateway has accepted it, and when that says the worker is gone."""
LINGER_SECONDS = 20.0
_ROUTE_SECONDS = _FORWARD_SECONDS = 60.0
_POLL_SECONDS = 0.02


@dataclass
class _Forward:
    listener: socket.socket
    asked_at: float


class Gateway:
    def __init__(self, name: str, port: int, token: str) -> None:
        """``port`` is where this gateway listens for others, or 0 if it only dials the addresses that it is given."""
        self._peers = Peers(Hello(secrets.randbits(63) + 1, name, port, 0, 0), token, self._take, self._break)
        self._streams: dict[tuple[int, int], tuple[Stream, asyncio.Task[Any]]] = {}
        self._forwards: dict[tuple[int, int, bool], _Forward] = {}
        self._exposed: dict[object, dict[int, int]] = {}
        """For each client, the loopback ports that other hosts may reach, by the number that they ask for."""
        self._connections: set[socket.socket] = set()
        self._is_unused = asyncio.Event()
        self._tasks = Tasks()

    async def run(self, clients: socket.socket, listener: socket.socket | None) -> None:
        """Serve until all clients have gone, and what they sent last has been delivered."""
        await self._peers.start(listener)
        server = await asyncio.start_unix_server(self._serve, sock=clients)
        await self._is_unused.wait()
        server.close()
        for connection in self._connections:
            _hang_up(connection, socket.SHUT_RD)  # What has been written to it is still read.
        deadline = time.monotonic() + LINGER_SECONDS
        while (self._streams or time.monotonic() - self._peers.relayed_at < 1) and time.monotonic() < deadline:
            if self._streams and not any(stream.link.is_fresh for stream, _ in self._streams.values()):
                break
            await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        exposed = self._exposed[writer] = {}
        with suppress(OSError):
            while line := await reader.readline():
                writer.write(json.dumps(self._answer(json.loads(line), exposed)).encode() + b"\n")
        writer.close()
        del self._exposed[writer]
        if not self._exposed:
            self._is_unused.set()

    def _answer(self, request: list[Any], exposed: dict[int, int]) -> Any:
        match request:
            case ["expose", number, port]:
                exposed[number] = port
            case ["exposed", number]:
                return self._port_for(number)
            case ["forward", host, port, is_watching]:
                return self._forward(host, port, is_watching)
            case ["find", address, port]:
                dialer = self._peers.dial(address, port)
                dialer.wanted_at = math.inf
                link = dialer.link if dialer.link is not None and dialer.link.is_fresh else None
                host = self._peers.own.host if dialer.is_itself else link and link.peer.host
                return host, dialer.problem, dialer.is_hopeless
            case ["hosts"]:
                return list(self._peers.describe().values())
        return self._peers.own.host

    def _port_for(self, number: int) -> int | None:
        return next((ports[number] for ports in reversed(self._exposed.values()) if number in ports), None)

    def _forward(self, host: int, port: int, is_watching: bool) -> int:
        """Return a loopback port whose connections lead to that port of the host."""
        if (key := (host, port, is_watching)) not in self._forwards:
            self._forwards[key] = _Forward(socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN), 0.0)
            self._tasks.start(self._accept(key))
        self._forwards[key].asked_at = time.monotonic()
        return int(self._forwards[key].listener.getsockname()[1])

    async def _accept(self, key: tuple[int, int, bool]) -> None:
        def accept() -> None:
            with suppress(OSError):
                self._tasks.start(self._open(_prepared(forward.listener.accept()[0]), *key))

        loop, forward = asyncio.get_running_loop(), self._forwards[key]
        forward.listener.setblocking(False)
        loop.add_reader(forward.listener, accept)
        while (left := forward.asked_at + _FORWARD_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        loop.remove_reader(forward.listener)
        self._forwards.pop(key).listener.close()

    async def _open(self, connection: socket.socket, host: int, port: int, is_watching: bool) -> None:
        """Join a worker's connection to a port of another host. If the link breaks, it closes without ``ENDED``."""

        def tell(news: bytes) -> None:
            with suppress(OSError):
                connection.send(news * is_watching)

        with connection:
            deadline = time.monotonic() + _ROUTE_SECONDS
            while (link := self._peers.route(host)) is None:
                if time.monotonic() > deadline or _has_hung_up(connection):
                    return
                await asyncio.sleep(_POLL_SECONDS)
            stream = self._register(Stream(link, self._peers.own.host, host, secrets.randbits(64)))
            stream.send(Kind.OPEN, port)
            if await stream.is_accepted:
                tell(OPENED)
                await self._carry(stream, connection, lambda: tell(ENDED))
            else:
                tell(ENDED)

    async def _receive(self, stream: Stream, number: int) -> None:
        """Join another host's stream to a worker's port here."""
        port = self._port_for(number)
        with _prepared(socket.socket()) as connection:
            try:
                if port is None:
                    raise ConnectionRefusedError
                await asyncio.get_running_loop().sock_connect(connection, (LOOPBACK, port))
            except ConnectionError:
                return stream.send(Kind.REFUSE)
            stream.send(Kind.ACCEPT)
            await self._carry(stream, connection, lambda: None)

    async def _carry(self, stream: Stream, connection: socket.socket, on_end: Callable[[], None]) -> None:
        """Pass data both ways, until each side has seen the other's end."""
        upload = self._tasks.start(stream.upload(connection))
        self._connections.add(connection)
        try:
            await stream.download(connection)
            on_end()
            _hang_up(connection, socket.SHUT_RDWR)
            await asyncio.wait([upload], timeout=_ROUTE_SECONDS)
        finally:
            self._connections.remove(connection)
            upload.cancel()
            await asyncio.wait([upload])  # It must let go of the connection before that is closed.

    def _register(self, stream: Stream, task: asyncio.Task[Any] | None = None) -> Stream:
        key, task = (stream.other_host, stream.number), task or asyncio.current_task()
        assert task is not None
        self._streams[key] = stream, task
        task.add_done_callback(lambda _: self._streams.pop(key, None))
        return stream

    def _take(self, link: Link, frame: Frame) -> None:
        if (known := self._streams.get((frame.source, frame.stream))) is not None:
            known[0].receive(frame)
        elif frame.kind is Kind.OPEN:
            stream = Stream(link, self._peers.own.host, frame.source, frame.stream)
            self._register(stream, self._tasks.start(self._receive(stream, frame.number)))

    def _break(self, link: Link, host: int) -> None:
        for stream, task in list(self._streams.values()):
            is_relayed = stream.other_host != stream.link.peer.host
            # A relay may use either of its links to this host, so its streams depend on both.
            is_affected = stream.link is link or (is_relayed and stream.link.peer.host == link.peer.host)
            if is_affected and host in (0, stream.other_host) and not stream.has_all_parts:
                task.cancel()


def _prepared(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _hang_up(connection: socket.socket, how: int) -> None:
    with suppress(OSError):
        connection.shutdown(how)


def _has_hung_up(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
