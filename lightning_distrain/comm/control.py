"""Small labelled messages that every worker sends to every other.

Each starts with an envelope of a fixed size on the same group. Workers that disagree on the next collective therefore
still receive each other's labels, and fail at once instead of mixing values or hanging.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Any

from lightning_distrain.comm.instruments import STATS_BYTES
from lightning_distrain.comm.transport import Transport
from lightning_distrain.membership.job_store import describe_places

INLINE_BYTES = 372
_LABEL_BYTES = 128
_ENVELOPE = struct.Struct(f"<IQ{_LABEL_BYTES}s{STATS_BYTES}s{INLINE_BYTES}s")
IDLE = "its wait for the others' remaining evaluation batches"


def exchange(transport: Transport, label: str, body: bytes, idle_allowed: bool = False) -> list[bytes | None]:
    """Send ``body`` to all workers, and return each worker's body by rank, or None for an idle worker."""
    return start_exchange(transport, label, body, idle_allowed)()


def start_exchange(
    transport: Transport, label: str, body: bytes, idle_allowed: bool = False
) -> Callable[[], list[bytes | None]]:
    """Start ``exchange`` and return its wait function. Others may overlap it if no body exceeds ``INLINE_BYTES``."""
    own, stats = label.encode(errors="replace"), b"" if transport.all_stats is None else transport.all_stats.own
    arrival = transport.gather_bytes(_ENVELOPE.pack(zlib.crc32(own), len(body), own, stats, body), label)
    return lambda: _read(transport, label, body, list(map(_ENVELOPE.unpack, arrival())), idle_allowed)


def _read(
    transport: Transport, label: str, body: bytes, envelopes: list[Any], idle_allowed: bool
) -> list[bytes | None]:
    idle = zlib.crc32(IDLE.encode())
    calls = {call for call, *_ in envelopes}
    if len(calls - {idle} if idle_allowed else calls) > 1:
        places = ["in " + text.rstrip(b"\0").decode(errors="replace") for _, _, text, *_ in envelopes]
        raise transport.disagree(
            [rank for rank, (call, *_) in enumerate(envelopes) if call not in (envelopes[0][0], idle)],
            f"The workers disagree on the next collective: {describe_places(places, transport.ranks)}. "
            "Every worker must make the same calls in the same order.",
        )
    longest = max(length for _, length, *_ in envelopes)
    if transport.all_stats is not None:
        transport.all_stats.received = {rank: stats for rank, (*_, stats, _) in enumerate(envelopes)}
    bodies = [beginning for *_, beginning in envelopes]
    if longest > INLINE_BYTES:
        bodies = transport.gather_bytes(body.ljust(longest, b"\0"), label)()
    return [None if call == idle else each[:size] for (call, size, *_), each in zip(envelopes, bodies, strict=True)]
