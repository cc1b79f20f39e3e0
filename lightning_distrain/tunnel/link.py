"""A link between two gateways, which is made of several TLS connections, called lanes."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lightning_distrain.tunnel import frames
from lightning_distrain.tunnel.frames import Frame, Hello, Kind
from lightning_distrain.tunnel.tasks import Tasks

HANDSHAKE_SECONDS = 10.0
_SHORT_BYTES = 2048
_FRESH_SECONDS = 4.0


class Lane(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def address(self) -> str:
        """The other side's IP address."""
        return str(self.writer.get_extra_info("peername")[0]).removeprefix("::ffff:")

    async def secure(self, context: ssl.SSLContext, own: Hello) -> Hello:
        """Start TLS, and exchange greetings."""
        _tune(self.writer.get_extra_info("socket"))
        self.writer.transport.set_write_buffer_limits(0)
        await self.writer.start_tls(context)
        self.writer.transport.set_write_buffer_limits(1)
        self.writer.write(Frame(Kind.HELLO, payload=frames.encode(own)).encode())
        return frames.parse_hello((await frames.read_frame(self.reader)).payload)

    def close(self) -> None:
        self.writer.transport.abort()


class _Queue:
    """Gives each frame to the first lane that is free. Lanes that took turns would each learn only part of the rate."""

    def __init__(self) -> None:
        self._frames: deque[tuple[Frame, asyncio.Event | None]] = deque()
        self._free: dict[int, asyncio.Future[tuple[Frame, asyncio.Event | None]]] = {}

    def put(self, frame: Frame, taken: asyncio.Event | None) -> None:
        if not self._free:
            self._frames.append((frame, taken))
        elif not (waiting := self._free.pop(min(self._free))).cancelled():
            waiting.set_result((frame, taken))

    async def get(self, lane: int) -> tuple[Frame, asyncio.Event | None]:
        if self._frames:
            return self._frames.popleft()
        self._free[lane] = asyncio.get_running_loop().create_future()
        return await self._free[lane]


class Link:
    """Long frames spill over to further lanes, as one TCP connection often cannot fill a link with delay and loss.

    Short frames have a lane of their own, so heartbeats never wait behind tensors.
    """

    def __init__(
        self, peer: Hello, address: str, on_frame: Callable[["Link", Frame], None], on_close: Callable[["Link"], None]
    ) -> None:
        self.peer, self.address = peer, address
        self.hosts_beyond: set[int] = set()
        """The hosts that the other side can relay to."""
        self.heard_at = time.monotonic()
        self.round_trip: float | None = None
        self.is_closed = False
        self._on_frame, self._on_close = on_frame, on_close
        self._lanes: dict[int, Lane] = {}
        self._short, self._long = _Queue(), _Queue()
        self._tasks = Tasks()

    @property
    def is_complete(self) -> bool:
        return len(self._lanes) == frames.LANES

    @property
    def is_fresh(self) -> bool:
        return not self.is_closed and time.monotonic() - self.heard_at < _FRESH_SECONDS

    def add_lane(self, index: int, lane: Lane) -> None:
        if index in self._lanes:
            raise frames.ProtocolError("a lane was opened twice")
        self._lanes[index] = lane
        self._tasks.start(self._read(lane))
        self._tasks.start(self._write(index, lane))

    def send(self, frame: Frame, taken: asyncio.Event | None = None) -> None:
        """Queue a frame, and set ``taken`` once a lane has it. Frames may overtake each other."""
        (self._long if len(frame.payload) > _SHORT_BYTES else self._short).put(frame, taken)

    def ping(self) -> None:
        self.send(Frame(Kind.PING, number=time.monotonic_ns()))

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._tasks.cancel()
            for lane in self._lanes.values():
                lane.close()
            self._on_close(self)

    async def _read(self, lane: Lane) -> None:
        with suppress(OSError):
            while True:
                frame = await frames.read_frame(lane.reader)
                self.heard_at = time.monotonic()
                if frame.kind is Kind.PING:
                    self.send(Frame(Kind.PONG, number=frame.number))
                elif frame.kind is Kind.PONG:
                    self.round_trip = (time.monotonic_ns() - frame.number) / 1e9
                else:
                    self._on_frame(self, frame)
        self.close()

    async def _write(self, index: int, lane: Lane) -> None:
        queue = self._long if index else self._short
        with suppress(OSError):
            while True:
                frame, taken = await queue.get(index)
                lane.writer.write(frame.encode())
                if taken is not None:
                    taken.set()
                await lane.writer.drain()
        self.close()


def _tune(connection: socket.socket) -> None:
    """Set those options that the system has and allows."""
    options: dict[str, int | bytes] = {
        "TCP_NODELAY": 1,
        "TCP_NOTSENT_LOWAT": frames.MOST_BYTES,  # Frames wait in our queue, from which any lane can take them.
        "TCP_CONGESTION": b"bbr",  # It does not slow down for random loss, or after the pause between two exchanges.
        "TCP_KEEPIDLE": 20,  # Routers forget idle connections.
    }
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        with suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
