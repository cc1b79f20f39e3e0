"""Real gateways on loopback, without a job."""

import random
import socket
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress

import pytest

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.routes import TunnelledRoutes
from lightning_distrain.tunnel import client, frames, peers, stream, tokens
from lightning_distrain.tunnel.frames import Frame, Hello, Kind

LOOPBACK = "127.0.0.1"


class Host:
    def __init__(self, cleanup, listens):
        listener = socket.create_server((LOOPBACK, 0)) if listens else None
        self.port, self._cleanup = listener and listener.getsockname()[1], cleanup
        self.gateway = client.GatewayClient.start(client.socket_path(uuid.uuid4().hex[:16]), listener)
        self.process, self.routes = self.gateway._process, TunnelledRoutes(self.gateway)
        cleanup.callback(self.gateway.close)
        cleanup.callback(self.process.kill)

    def meet(self, other):
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            with suppress(OSError):
                return self.routes.gateway_at(LOOPBACK, other.port)
            time.sleep(0.02)
        raise TimeoutError

    def serve(self, is_exposed=True):
        server = self._cleanup.enter_context(socket.create_server((LOOPBACK, 0)))
        server.settimeout(20)
        if is_exposed:
            self.gateway.ask("expose", *[server.getsockname()[1]] * 2)
        return server

    def line_to(self, other, server, seconds=20):
        return self.routes.line(other.routes.own_address, server.getsockname()[1], seconds)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv(tokens.VARIABLE, tokens.new())
    with ExitStack() as cleanup:
        yield lambda listens=True: Host(cleanup, listens)


def assert_carries(sender, receiver, length=1 << 20):
    data, server = random.Random(0).randbytes(length), receiver.serve()
    place = sender.routes.endpoint(receiver.routes.own_address, server.getsockname()[1])

    def send():
        with socket.create_connection(place, 20) as connection:
            start, dice = 0, random.Random(1)
            while start < length:  # Short and long frames take different lanes.
                connection.sendall(data[start : (start := start + dice.choice([1, 48, 3000, 1 << 20]))])

    threading.Thread(target=send, daemon=True).start()
    with server.accept()[0] as connection, connection.makefile("rb") as received:
        connection.settimeout(20)
        assert received.read() == data


def test_a_stream_longer_than_the_window_arrives_whole_in_either_direction(host):
    dialer, listener = host(listens=False), host()
    dialer.meet(listener)
    assert_carries(dialer, listener, stream.WINDOW_BYTES + (5 << 20))
    assert_carries(listener, dialer)


def test_hosts_that_only_dial_out_reach_each_other_through_a_third(host):
    relay, first, second = host(), host(listens=False), host(listens=False)
    for each in (first, second):
        each.meet(relay)
    assert_carries(first, second)
    assert first.routes.hosts()[second.routes.own_address]["relay"] == client.host_name()


def test_only_the_jobs_own_ports_can_be_reached(host):
    first, second = host(), host()
    first.meet(second)
    with pytest.raises(ConnectionRefusedError):
        first.line_to(second, second.serve(is_exposed=False))


def test_a_worker_that_ends_is_told_from_a_relay_that_does(host):
    relay, first, second = host(), host(listens=False), host(listens=False)
    for each in (first, second):
        each.meet(relay)
    server = second.serve()
    ending, cut = first.line_to(second, other := second.serve()), first.line_to(second, server)
    other.accept()[0].close()
    time.sleep(0.5)
    assert (ending.has_ended(), cut.has_ended()) == (True, False)
    relay.process.kill()
    time.sleep(0.5)
    assert (cut.connection.recv(1), cut.has_ended()) == (b"", False)
    with pytest.raises(TimeoutError):
        first.line_to(second, server, seconds=0.5)


def test_a_port_that_refuses_is_no_proof_that_the_workers_behind_it_have_ended(host):
    first, second = host(), host()
    first.meet(second)
    line = first.line_to(second, server := second.serve())
    second.process.kill()
    second.process.wait()
    with closing(line.connection), pytest.raises(TimeoutError):
        first.line_to(second, server, seconds=1)


def test_a_host_with_another_token_is_told_so_and_learns_nothing(host, monkeypatch):
    member = host()
    monkeypatch.setenv(tokens.VARIABLE, tokens.new())
    stranger = host()
    with pytest.raises(ConfigurationError, match="it has another DISTRAIN_TOKEN"):
        stranger.meet(member)
    assert stranger.routes.hosts() == member.routes.hosts() == {}


def test_idle_and_garbled_connections_keep_nobody_out(host):
    first, second, dice = host(), host(), random.Random(0)
    with ExitStack() as open_ones:
        for number in range(2 * peers.MOST_HANDSHAKES):
            connection = open_ones.enter_context(socket.create_connection((LOOPBACK, first.port), 20))
            connection.sendall(b"\x16\x03\x01" * (number % 4 == 1) + dice.randbytes(dice.randrange(300)) * (number % 2))
        second.meet(first)
        assert_carries(second, first)


def test_random_frames_from_a_holder_of_the_token_disturb_no_other_link(host):
    first, second, dice = host(), host(), random.Random(0)
    second.meet(first)
    context, _ = tokens.tls_contexts(tokens.from_environment())
    known = [0, 1, first.gateway.host, 2**64 - 1]
    for number in range(20):
        with socket.create_connection((LOOPBACK, first.port), 20) as plain:
            assert plain.recv(len(frames.BANNER)) == frames.BANNER
            with context.wrap_socket(plain) as secure, suppress(OSError):
                secure.sendall(Frame(Kind.HELLO, payload=frames.encode(Hello(1, "", 0, number, 0))).encode())
                for _ in range(100):
                    payload = dice.randbytes(dice.choice([0, 5, 5000]))
                    secure.sendall(Frame(dice.choice(list(Kind)[2:]), *dice.choices(known, k=4), payload).encode())
                secure.sendall(dice.randbytes(100))
    assert_carries(second, first)
