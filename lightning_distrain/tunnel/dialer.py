"""Makes links to one address, and makes a new one whenever the last has fallen silent."""

import asyncio
import os
import secrets
import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack

from lightning_distrain.tunnel import frames, tokens
from lightning_distrain.tunnel.frames import Hello
from lightning_distrain.tunnel.link import HANDSHAKE_SECONDS, Lane, Link

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_CONNECT_SECONDS = 4.0
_REMEMBERED_SECONDS = 3600.0


class _Mismatch(ConnectionError):
    """A gateway has answered, but trying again cannot help."""


class Dialer:
    def __init__(
        self, address: str, port: int, context: ssl.SSLContext, own: Hello, new_link: Callable[[Hello, str], Link]
    ) -> None:
        self.address, self.port = address, port
        self.link: Link | None = None
        """The latest link that was made, which may have closed."""
        self.problem: str | None = None
        """Why the latest attempt has failed."""
        self.is_hopeless = self.is_itself = False
        self.wanted_at = time.monotonic()
        self.wake = asyncio.Event()
        self._context, self._own, self._new_link = context, own, new_link

    def renew(self) -> None:
        self.wanted_at = max(self.wanted_at, time.monotonic())

    async def run(self) -> None:
        """Keep a link, until nobody has answered at this address or named it for an hour."""
        pause = _FIRST_PAUSE_SECONDS
        while not self.is_itself and time.monotonic() - self.wanted_at < _REMEMBERED_SECONDS:
            if self.link is not None and self.link.is_fresh:
                self.renew()
                pause = _FIRST_PAUSE_SECONDS
                self.wake.clear()
                await asyncio.wait([waiter := asyncio.ensure_future(self.wake.wait())], timeout=1)
                waiter.cancel()
            else:
                await self._try()
                await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))

    async def _try(self) -> None:
        try:
            self.link, self.problem, self.is_hopeless = await self._connect(), None, False
        except OSError as error:
            self.problem, self.is_hopeless = _describe(error), isinstance(error, _Mismatch)

    async def _connect(self) -> Link:
        own = self._own._replace(link=secrets.randbits(63))
        with ExitStack() as undo:
            first, peer = await self._open(self.address, own, undo)
            if peer.host == own.host:
                self.is_itself = True
                raise _Mismatch("that is this host itself")
            opening = (self._open(first.address, own._replace(lane=lane), undo) for lane in range(1, frames.LANES))
            lanes = [first]
            for outcome in await asyncio.gather(*opening, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                lanes.append(outcome[0])
            link = self._new_link(peer, first.address)
            undo.pop_all()
        for index, lane in enumerate(lanes):
            link.add_lane(index, lane)
        return link

    async def _open(self, address: str, own: Hello, undo: ExitStack) -> tuple[Lane, Hello]:
        async with asyncio.timeout(_CONNECT_SECONDS):
            limit = 2 * frames.MOST_BYTES
            lane = Lane(*await asyncio.open_connection(address, self.port, limit=limit, happy_eyeballs_delay=0.25))
        undo.callback(lane.close)
        try:
            banner = await asyncio.wait_for(lane.reader.readexactly(len(frames.BANNER)), _CONNECT_SECONDS)
        except (TimeoutError, asyncio.IncompleteReadError):
            banner = b""
        if not banner.startswith(frames.BANNER_START):
            raise ConnectionError(f"what listens there is not a job with a {tokens.VARIABLE}")
        if banner != frames.BANNER:
            raise _Mismatch("it runs another release of lightning_distrain")
        try:
            return lane, await asyncio.wait_for(lane.secure(self._context, own), HANDSHAKE_SECONDS)
        except ssl.SSLCertVerificationError:
            raise _Mismatch(f"it has another {tokens.VARIABLE}. Set the same one on every host") from None


def _describe(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer. It may be down, or a firewall may block the port"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    is_systems = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
    return os.strerror(error.errno or 0).lower() if is_systems else str(error.strerror or error)
