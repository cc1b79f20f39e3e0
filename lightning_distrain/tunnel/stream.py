"""A stream: one loopback connection on each of two hosts, joined through a link."""

import asyncio
import itertools
import socket
from contextlib import suppress

from lightning_distrain.tunnel import frames
from lightning_distrain.tunnel.frames import Frame, Kind
from lightning_distrain.tunnel.link import Link

WINDOW_BYTES = 32 << 20
"""The most that a stream has under way, and so the most that a gateway holds for it. It is 250 ms at 1 Gbit/s."""
_BYTES_OF_A_PART = 128
"""What each part costs besides its payload, so that tiny parts cannot fill the memory."""


class Stream:
    def __init__(self, link: Link, own_host: int, other_host: int, number: int) -> None:
        self.link, self.other_host, self.number = link, other_host, number
        self.is_accepted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._own_host = own_host
        self._parts: dict[int, bytes] = {}
        self._held = self._unconfirmed = self._received = 0
        self._count: int | None = None
        self._has_part, self._has_credit = asyncio.Event(), asyncio.Event()

    @property
    def has_all_parts(self) -> bool:
        """Whether the other side's end has arrived, and everything before it."""
        return self._received == self._count

    def send(self, kind: Kind, number: int = 0, payload: bytes = b"", taken: asyncio.Event | None = None) -> None:
        self.link.send(Frame(kind, self._own_host, self.other_host, self.number, number, payload), taken)

    def receive(self, frame: Frame) -> None:
        if frame.kind is Kind.DATA:
            self._held += len(frame.payload) + _BYTES_OF_A_PART
            if self._held > WINDOW_BYTES + 2 * frames.MOST_BYTES:
                raise frames.ProtocolError("a stream has sent more than its window")
            self._parts[frame.number], self._received = frame.payload, self._received + 1
            self._count = self._count if frame.payload else frame.number + 1
            self._has_part.set()
        elif frame.kind is Kind.CREDIT:
            self._unconfirmed -= frame.number
            self._has_credit.set()
        elif not self.is_accepted.done():
            self.is_accepted.set_result(frame.kind is Kind.ACCEPT)

    async def upload(self, connection: socket.socket) -> None:
        """Send what the connection yields, and then its end."""
        loop, taken = asyncio.get_running_loop(), asyncio.Event()
        for number in itertools.count():
            try:
                data = await loop.sock_recv(connection, frames.MOST_BYTES)
            except OSError:
                data = b""
            self._unconfirmed += len(data) + _BYTES_OF_A_PART
            self.send(Kind.DATA, number, data, taken)
            if not data:
                return
            await taken.wait()  # So streams take turns at the link.
            taken.clear()
            while self._unconfirmed >= WINDOW_BYTES:
                await self._has_credit.wait()
                self._has_credit.clear()

    async def download(self, connection: socket.socket) -> None:
        """Write the other side's parts to the connection in their order, until the last."""
        loop, passed = asyncio.get_running_loop(), 0
        for number in itertools.count():
            while number not in self._parts:
                await self._has_part.wait()
                self._has_part.clear()
            if not (data := self._parts.pop(number)):
                return
            with suppress(OSError):  # Our side has ended, and `upload` says so.
                await loop.sock_sendall(connection, data)
            self._held -= len(data) + _BYTES_OF_A_PART
            if (passed := passed + len(data) + _BYTES_OF_A_PART) >= WINDOW_BYTES // 8:
                self.send(Kind.CREDIT, passed)
                passed = 0
