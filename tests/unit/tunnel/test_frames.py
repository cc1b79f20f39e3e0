"""Whatever bytes arrive, a parser returns a value within the limits or raises ``ConnectionError``."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distrain.tunnel import frames
from lightning_distrain.tunnel.frames import Frame, Kind

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
numbers = st.integers(0, 2**64 - 1)
any_frame = st.builds(Frame, st.sampled_from(Kind), numbers, numbers, numbers, numbers, st.binary(max_size=50))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.ip_addresses().map(str)
nearly_right = st.lists(scalars | st.integers(0, 5), min_size=4, max_size=5)
payloads = st.binary() | (nearly_right | st.lists(nearly_right, max_size=3) | scalars).map(json.dumps).map(str.encode)


def read_all(data):
    async def read():
        reader, found = asyncio.StreamReader(), []
        reader.feed_data(data)
        reader.feed_eof()
        with suppress(ConnectionError):
            while True:
                found.append(await frames.read_frame(reader))
        return found

    return asyncio.run(read())


@seeded
@given(st.lists(any_frame, max_size=4), st.binary(max_size=80))
def test_frames_are_read_back_whatever_follows_them(sent, rest):
    data = b"".join(map(Frame.encode, sent)) + rest
    found = read_all(data)
    assert found[: len(sent)] == sent
    assert data.startswith(b"".join(map(Frame.encode, found)))


def test_a_frame_past_the_limit_is_refused_before_its_payload_is_read():
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(Frame(Kind.DATA, payload=bytes(frames.MOST_BYTES + 1)).encode()[:64])
        await frames.read_frame(reader)

    with pytest.raises(frames.ProtocolError):
        asyncio.run(read())


@seeded
@given(payloads)
def test_greetings_and_directories_are_valid_or_refused(payload):
    found = []
    with suppress(frames.ProtocolError):
        found.append(frames.parse_hello(payload))
    with suppress(frames.ProtocolError):
        found += frames.parse_directory(payload)
    for each in found:
        assert each.name.isprintable()
        assert 0 <= each.port < 2**16
        assert 0 < each.host < 2**64


def test_deep_nesting_and_long_directories_are_refused():
    for payload in (b"[" * frames.MOST_BYTES, frames.encode([[1, "a", "10.0.0.1", 1]] * (frames.MOST_HOSTS + 1))):
        with pytest.raises(frames.ProtocolError):
            frames.parse_directory(payload)
