"""Small labelled messages that every worker sends to every other.

All of them start as an envelope of one size on one group. So workers that disagree on the next collective still
complete a round together, read each other's labels, and fail at once instead of mixing values or hanging.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Any

from lightning_distrain.comm.instruments import CARD_BYTES
from lightning_distrain.comm.transport import Channel
from lightning_distrain.membership.job_store import describe_places

INLINE_BYTES = 372
_LABEL_BYTES = 128
_ENVELOPE = struct.Struct(f"<IQ{_LABEL_BYTES}s{CARD_BYTES}s{INLINE_BYTES}s")
IDLE = "its wait for the others' remaining evaluation batches"


def exchange(channel: Channel, label: str, body: bytes, idle_allowed: bool = False) -> list[bytes | None]:
    """Each worker's body by rank; None for an idle worker."""
    return start_exchange(channel, label, body, idle_allowed)()


def start_exchange(
    channel: Channel, label: str, body: bytes, idle_allowed: bool = False
) -> Callable[[], list[bytes | None]]:
    """Returns what waits for the result. Other messages may come in between, if no body is over ``INLINE_BYTES``."""
    own, card = label.encode(errors="replace"), b"" if channel.cards is None else channel.cards.own
    arrival = channel.gather_bytes(_ENVELOPE.pack(zlib.crc32(own), len(body), own, card, body), label)
    return lambda: _read(channel, label, body, list(map(_ENVELOPE.unpack, arrival())), idle_allowed)


def _read(channel: Channel, label: str, body: bytes, envelopes: list[Any], idle_allowed: bool) -> list[bytes | None]:
    idle = zlib.crc32(IDLE.encode())
    calls = {call for call, *_ in envelopes}
    if len(calls - {idle} if idle_allowed else calls) > 1:
        places = ["in " + text.rstrip(b"\0").decode(errors="replace") for _, _, text, *_ in envelopes]
        raise channel.disagree(
            [rank for rank, (call, *_) in enumerate(envelopes) if call not in (envelopes[0][0], idle)],
            f"The workers disagree on the next collective: {describe_places(places, channel.ranks)}. "
            "Every worker must make the same calls in the same order.",
        )
    longest = max(length for _, length, *_ in envelopes)
    if channel.cards is not None:
        channel.cards.received = {rank: card for rank, (*_, card, _) in enumerate(envelopes)}
    bodies = [beginning for *_, beginning in envelopes]
    if longest > INLINE_BYTES:
        bodies = channel.gather_bytes(body.ljust(longest, b"\0"), label)()
    return [None if call == idle else each[:size] for (call, size, *_), each in zip(envelopes, bodies, strict=True)]
