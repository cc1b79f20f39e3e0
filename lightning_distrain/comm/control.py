"""Small labelled messages that every worker sends to every other.

All of them start as an envelope of one size on one group. So workers that disagree on the next collective still
complete a round together, read each other's labels, and fail at once instead of mixing values or hanging.
"""

import struct
import zlib
from typing import Self

import torch

from lightning_distrain.cluster.noticeboard import describe_places
from lightning_distrain.comm.channel import Channel
from lightning_distrain.comm.wire import byte_tensor

INLINE_BYTES = 372
_LABEL_BYTES = 128
_ENVELOPE = struct.Struct(f"<IQ{_LABEL_BYTES}s{INLINE_BYTES}s")
_IDLE = "its wait for the others' remaining evaluation batches"
_QUESTION = b"\0?"


class _Round:
    def __init__(self, channel: Channel, label: str, text: bytes, body: bytes) -> None:
        self._channel, self._label = channel, label
        self._envelope = byte_tensor(_ENVELOPE.pack(zlib.crc32(text), len(body), text, body))
        self._rows = torch.empty((channel.size, _ENVELOPE.size), dtype=torch.uint8, device="cpu")
        self.again()

    def again(self) -> Self:
        self._transfer = self._channel.all_gather(self._rows, self._envelope, self._label)
        return self

    def wait(self) -> list[tuple[int, int, bytes, bytes]]:
        """By rank: the label's checksum, the body's length, and the beginnings of both."""
        self._transfer.wait()
        return list(_ENVELOPE.iter_unpack(self._rows.numpy().tobytes()))


class Message:
    """One message from each worker, in flight. Nothing else may use the channel until ``wait`` has returned."""

    def __init__(self, channel: Channel, label: str, body: bytes, idle_allowed: bool = False) -> None:
        self._channel, self._label, self._body, self._idle_allowed = channel, label, body, idle_allowed
        self._round = _Round(channel, label, label.encode(errors="replace"), body)

    def wait(self) -> list[bytes | None]:
        """Each worker's body by rank; None for an idle worker."""
        envelopes = self._round.wait()
        while any(label.startswith(_QUESTION) for _, _, label, _ in envelopes):
            envelopes = self._round.again().wait()
        idle = zlib.crc32(_IDLE.encode())
        calls = {call for call, *_ in envelopes}
        if len(calls - {idle} if self._idle_allowed else calls) > 1:
            places = ["in " + label.rstrip(b"\0").decode(errors="replace") for _, _, label, _ in envelopes]
            raise self._channel.fail(
                f"The workers disagree on the next collective: {describe_places(places)}. "
                "Every worker must make the same calls in the same order.",
                on_all_workers=True,
            )
        longest = max(length for _, length, _, _ in envelopes)
        bodies = [body for *_, body in envelopes]
        if longest > INLINE_BYTES:
            rows = torch.empty((self._channel.size, longest), dtype=torch.uint8, device="cpu")
            self._channel.all_gather(rows, byte_tensor(self._body.ljust(longest, b"\0")), self._label).wait()
            bodies = [row.numpy().tobytes() for row in rows]
        return [None if call == idle else body[:size] for (call, size, *_), body in zip(envelopes, bodies, strict=True)]


def idle_until_all_are(channel: Channel) -> None:
    """Lets the others' messages complete without this worker, until they all have come here too."""
    while any(body is not None for body in Message(channel, _IDLE, b"", idle_allowed=True).wait()):
        pass


def all_are_in(channel: Channel, label: str) -> bool:
    """Whether every worker is asking this same question. One that is sending a message sends it again."""
    envelopes = _Round(channel, label, _QUESTION + label.encode(), b"").wait()
    return len({call for call, *_ in envelopes}) == 1
