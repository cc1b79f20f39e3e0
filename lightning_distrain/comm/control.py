"""Small labelled messages that every worker sends to every other.

All of them start as an envelope of one size on one group. So workers that disagree on the next collective still
complete a round together, read each other's labels, and fail at once instead of mixing values or hanging.
"""

import struct
import zlib

import torch

from lightning_distrain.cluster.noticeboard import describe_places
from lightning_distrain.comm.channel import Channel
from lightning_distrain.comm.wire import byte_tensor

INLINE_BYTES = 372
_LABEL_BYTES = 128
_ENVELOPE = struct.Struct(f"<IQ{_LABEL_BYTES}s{INLINE_BYTES}s")
_IDLE = "its wait for the others' remaining evaluation batches"


def exchange(channel: Channel, label: str, body: bytes, idle_allowed: bool = False) -> list[bytes | None]:
    """Each worker's body by rank; None for an idle worker."""
    own = label.encode(errors="replace")
    envelope = _ENVELOPE.pack(zlib.crc32(own), len(body), own, body)
    envelopes = list(map(_ENVELOPE.unpack, channel.gather_bytes(envelope, label)))
    idle = zlib.crc32(_IDLE.encode())
    calls = {call for call, *_ in envelopes}
    if len(calls - {idle} if idle_allowed else calls) > 1:
        places = ["in " + text.rstrip(b"\0").decode(errors="replace") for _, _, text, _ in envelopes]
        raise channel.fail(
            f"The workers disagree on the next collective: {describe_places(places)}. "
            "Every worker must make the same calls in the same order.",
            on_all_workers=True,
        )
    longest = max(length for _, length, _, _ in envelopes)
    bodies = [beginning for *_, beginning in envelopes]
    if longest > INLINE_BYTES:
        rows = torch.empty((channel.size, longest), dtype=torch.uint8, device="cpu")
        channel.all_gather(rows, byte_tensor(body.ljust(longest, b"\0")), label).wait()
        bodies = [row.numpy().tobytes() for row in rows]
    return [None if call == idle else each[:size] for (call, size, *_), each in zip(envelopes, bodies, strict=True)]


def idle_until_all_are(channel: Channel) -> None:
    """Lets the others' messages complete without this worker, until they all have come here too."""
    while any(body is not None for body in exchange(channel, _IDLE, b"", idle_allowed=True)):
        pass
