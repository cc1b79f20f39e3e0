"""The messages that gateways send each other inside TLS, and their limits."""

import asyncio
import ipaddress
import json
import struct
from enum import IntEnum
from typing import Any, NamedTuple

BANNER_START = b"distrain tunnel "
BANNER = BANNER_START + b"1\n"
"""What a gateway says before TLS starts. It ends with the version of these messages."""
MOST_BYTES = 1 << 17
MOST_HOSTS = 256
LANES = 5
"""The connections of a link: one for short frames, and the others for long ones."""
_HEADER = struct.Struct("!BQQQQI")


class ProtocolError(ConnectionError):
    """The other side has sent something that no gateway would."""


class Kind(IntEnum):
    HELLO = 1
    """The first frame on each connection. It holds a ``Hello``."""
    DIRECTORY = 2
    """The hosts that the sender has links to."""
    PING = 3
    PONG = 4
    BROKEN = 5
    """A relay may have lost frames to or from the host ``source``."""
    OPEN = 6
    """Asks for a stream to the port ``number``."""
    ACCEPT = 7
    REFUSE = 8
    DATA = 9
    """The part ``number`` of a stream. An empty part ends the stream."""
    CREDIT = 10
    """The receiver has passed on ``number`` more bytes."""


class Frame(NamedTuple):
    kind: Kind
    source: int = 0
    target: int = 0
    stream: int = 0
    number: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(*self[:-1], len(self.payload)) + self.payload


async def read_frame(reader: asyncio.StreamReader) -> Frame:
    try:
        kind, source, target, stream, number, length = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        if length > MOST_BYTES or not Kind.HELLO <= kind <= Kind.CREDIT:
            raise ProtocolError(f"a frame of kind {kind} has {length} bytes")
        return Frame(Kind(kind), source, target, stream, number, await reader.readexactly(length))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("the connection has closed") from None


class Hello(NamedTuple):
    host: int
    name: str
    port: int
    """The port that the host listens on, or 0."""
    link: int
    lane: int


class Entry(NamedTuple):
    """A host, and where it may be reached."""

    host: int
    name: str
    address: str
    port: int


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def parse_hello(payload: bytes) -> Hello:
    match _loads(payload):
        case [int(host), str(name), int(port), int(link), int(lane)] if _fits(host, port) and 0 <= lane < LANES:
            return Hello(host, printable(name), port, link, lane)
    raise ProtocolError("a greeting is malformed")


def parse_directory(payload: bytes) -> list[Entry]:
    if not isinstance(rows := _loads(payload), list) or len(rows) > MOST_HOSTS:
        raise ProtocolError("a directory is malformed")
    return list(map(_entry, rows))


def printable(name: str) -> str:
    """Return a name that is short, and safe to show in a terminal."""
    return plain(name[:64])


def plain(text: str) -> str:
    """Replace the characters that a terminal would act on."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _entry(row: object) -> Entry:
    match row:
        case [int(host), str(name), str(address), int(port)] if _fits(host, port):
            try:
                return Entry(host, printable(name), printable(str(ipaddress.ip_address(address))), port)
            except ValueError:
                pass
    raise ProtocolError("a directory's entry is malformed")


def _fits(host: int, port: int) -> bool:
    return 0 < host < 1 << 64 and 0 <= port < 1 << 16


def _loads(payload: bytes) -> Any:
    try:
        return json.loads(payload)
    except (ValueError, RecursionError):
        raise ProtocolError("a frame is not JSON") from None
