"""The other hosts that a gateway knows: it accepts their links, dials them, and finds a route to each.

Each gateway tells its neighbours whom it has links to, and each dials every host that it hears of. Two hosts that
cannot dial each other talk through a neighbour of both.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_distrain.tunnel import frames, tokens
from lightning_distrain.tunnel.dialer import Dialer
from lightning_distrain.tunnel.frames import Entry, Frame, Hello, Kind
from lightning_distrain.tunnel.link import HANDSHAKE_SECONDS, Lane, Link
from lightning_distrain.tunnel.tasks import Tasks

MOST_HANDSHAKES = 128
"""Beyond this many connections that have not shown the token, the oldest is closed."""
SILENCE_SECONDS = 60.0
_PING_SECONDS = 0.5
_DIRECT_SECONDS = 3.0
"""How long a new host's streams wait for a direct link. A stream keeps its route, and a relay is slower."""


class Peers:
    def __init__(
        self, own: Hello, token: str, on_frame: Callable[[Link, Frame], None], on_break: Callable[[Link, int], None]
    ) -> None:
        """``on_break(link, host)`` is called when frames on a link may be lost: that host's, or with 0 everyone's."""
        self.own, self._on_frame, self._on_break = own, on_frame, on_break
        self.relayed_at = 0.0
        self._client, self._server = tokens.tls_contexts(token)
        self._links: list[Link] = []
        self._accepted: dict[tuple[int, int], Link] = {}
        self._handshakes: dict[Lane, None] = {}
        self._dialers: dict[tuple[str, int], Dialer] = {}
        self._known: dict[int, tuple[Entry, float]] = {}
        """Each host that this one has heard of, and when it first did."""
        self._tasks = Tasks()

    async def start(self, listener: socket.socket | None) -> None:
        self._tasks.start(self._keep_alive())
        if listener is not None:
            limit = 2 * frames.MOST_BYTES
            self._listening = await asyncio.start_server(self._accept, sock=listener, limit=limit, backlog=1024)

    def dial(self, address: str, port: int) -> Dialer:
        if (dialer := self._dialers.get((address, port))) is None:
            dialer = self._dialers[address, port] = Dialer(address, port, self._client, self.own, self._new_link)
            self._tasks.start(dialer.run()).add_done_callback(
                lambda _: dialer.is_itself or self._dialers.pop((address, port))
            )
        dialer.renew()
        return dialer

    def route(self, host: int) -> Link | None:
        """Return the link on which to open a stream to the host, or None if there is none at present."""
        if (direct := self._direct(host)) is not None and direct.is_fresh:
            return direct
        if host not in self._known or (self.own.port and time.monotonic() - self._known[host][1] < _DIRECT_SECONDS):
            return None
        return next((link for link in self._links if link.is_fresh and host in link.hosts_beyond), None)

    def describe(self) -> dict[int, dict[str, Any]]:
        """Return what is known of each host."""
        table = {}
        for host, (entry, _) in self._known.items():
            link, dialer = self.route(host), self._dialers.get((entry.address, entry.port))
            is_direct = link is not None and link.peer.host == host
            table[host] = entry._asdict() | {
                "is_linked": link is not None,
                "relay": None if link is None or is_direct else link.peer.name,
                "round_trip": link.round_trip if link is not None and is_direct else None,
                "problem": dialer and dialer.problem,
            }
        return table

    def _direct(self, host: int) -> Link | None:
        """Return the oldest link to the host that is fresh, or else any."""
        links = [link for link in self._links if link.peer.host == host]
        return next((link for link in links if link.is_fresh), links[0] if links else None)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._handshakes) >= MOST_HANDSHAKES:
            del self._handshakes[oldest := next(iter(self._handshakes))]
            oldest.close()
        self._handshakes[lane := Lane(reader, writer)] = None
        writer.write(frames.BANNER)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                address, peer = lane.address, await lane.secure(self._server, self.own)
            if peer.host != self.own.host:
                if (key := (peer.host, peer.link)) not in self._accepted:
                    self._accepted[key] = Link(peer, address, self._take, self._forget)
                (link := self._accepted[key]).add_lane(peer.lane, lane)
                if link.is_complete:
                    self._adopt(link)
        except Exception:  # asyncio raises errors of many kinds for a connection that ends in a handshake.
            lane.close()
        finally:
            self._handshakes.pop(lane, None)

    def _new_link(self, peer: Hello, address: str) -> Link:
        self._adopt(link := Link(peer, address, self._take, self._forget))
        return link

    def _adopt(self, link: Link) -> None:
        self._links.append(link)
        link.ping()
        if not any(each.address == link.address and each.link is None for each in self._dialers.values()):
            self._hear_of(Entry(link.peer.host, link.peer.name, link.address, link.peer.port))
        self._known.setdefault(link.peer.host, (self._entry(link), time.monotonic()))
        asyncio.get_running_loop().call_soon(self._announce)

    def _entry(self, link: Link) -> Entry:
        """Return where others should dial the link's host. Its port may be mapped to another on the outside."""
        dialers = (each for each in self._dialers.values() if each.link and each.link.peer.host == link.peer.host)
        if (dialer := next(dialers, None)) is not None and dialer.link is not None:
            return Entry(link.peer.host, link.peer.name, dialer.link.address, dialer.port)
        return Entry(link.peer.host, link.peer.name, link.address, link.peer.port)

    def _hear_of(self, entry: Entry) -> None:
        if entry.host == self.own.host:
            return
        self._known.setdefault(entry.host, (entry, time.monotonic()))
        if len(self._known) > frames.MOST_HOSTS:
            del self._known[min(self._known, key=lambda host: (self.route(host) is not None, self._known[host][1]))]
        links = (each.link for each in self._dialers.values())
        is_dialed = any(link is not None and link.is_fresh and link.peer.host == entry.host for link in links)
        if self.own.port and entry.port and not is_dialed and len(self._dialers) < 4 * frames.MOST_HOSTS:
            self.dial(entry.address, entry.port)

    def _announce(self) -> None:
        entries = {link.peer.host: self._entry(link) for link in self._links}
        directory = Frame(Kind.DIRECTORY, payload=frames.encode(list(entries.values())[: frames.MOST_HOSTS]))
        for link in self._links:
            link.send(directory)

    def _take(self, link: Link, frame: Frame) -> None:
        if frame.kind is Kind.DIRECTORY:
            entries = frames.parse_directory(frame.payload)
            link.hosts_beyond = {entry.host for entry in entries}
            for entry in entries:
                self._hear_of(entry)
        elif frame.kind is Kind.BROKEN:
            self._on_break(link, frame.source)
        elif frame.target == self.own.host:
            self._on_frame(link, frame)
        elif (onward := self._direct(frame.target)) is not None and frame.source == link.peer.host:
            self.relayed_at = time.monotonic()
            onward.send(frame)
        else:
            link.send(Frame(Kind.BROKEN, source=frame.target))

    def _forget(self, link: Link) -> None:
        self._accepted = {key: each for key, each in self._accepted.items() if each is not link}
        self._on_break(link, 0)
        with suppress(ValueError):
            self._links.remove(link)
            for other in self._links:
                if other.peer.host != link.peer.host:
                    other.send(Frame(Kind.BROKEN, source=link.peer.host))
            self._announce()
        for dialer in self._dialers.values():
            if dialer.link is link:
                dialer.wake.set()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for link in {*self._links, *self._accepted.values()}:
                if time.monotonic() - link.heard_at > SILENCE_SECONDS:
                    link.close()
                else:
                    link.ping()
