"""How this process reaches other hosts: directly, or with a token through its host's gateway."""

import os
import socket
import sys
import uuid
import zlib
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.membership import network, private_network, process
from lightning_distrain.membership.gloo_addresses import TunnelledStore
from lightning_distrain.membership.placement import LOOPBACK, Placement
from lightning_distrain.tunnel import client, gateway, tokens
from lightning_distrain.tunnel.client import GatewayClient

_GATEWAY = "DISTRAIN_GATEWAY"
_RENDEZVOUS = 0
"""The number under which a gateway exposes its host's rendezvous store."""
_PREFIX = "gateway "
_GROUP_EXISTS = f"{tokens.VARIABLE} cannot protect a process group that exists already. Leave init_process_group out."


class Line:
    """An idle connection to another worker's port, whose closing shows that worker's end at once."""

    def __init__(self, connection: socket.socket, end: bytes = b"") -> None:
        """``end`` is what the connection yields when the worker has ended. Anything else only means a broken link."""
        connection.setblocking(False)
        self.connection, self._end = connection, end

    def has_ended(self) -> bool:
        try:
            return self.connection.recv(1, socket.MSG_PEEK) == self._end
        except OSError as error:
            return isinstance(error, ConnectionResetError) and not self._end


class Routes:
    """Direct connections, on which an address is an IP address."""

    is_encrypted = False
    own_address = LOOPBACK
    """The address at which this host reaches itself."""

    def listen(self, placement: Placement, is_rendezvous: bool = True) -> socket.socket:
        """Open a socket for a store: the rendezvous store, on the job's port, or a worker's own, on any port."""
        listener = network.listen(placement.address, placement.port if is_rendezvous else 0)
        if placement.spans_hosts:
            private_network.admit_only(listener, None)
        return listener

    def job_port(self, placement: Placement, listener: socket.socket) -> int:
        return int(listener.getsockname()[1])

    def find(self, address: str, port: int, seconds: float) -> tuple[socket.socket, str, str, tuple[str, int]]:
        """Return a connection to a host's rendezvous store, this host's and that host's address, and the place at
        which a store's client reaches it. Raise ``OSError`` if it cannot be reached."""
        probe = socket.create_connection((address, port), seconds)
        return probe, probe.getsockname()[0], probe.getpeername()[0], (probe.getpeername()[0], port)

    def line(self, address: str, port: int, seconds: float) -> Line:
        """Connect to a worker's port. Raise ``ConnectionRefusedError`` only if that worker has ended."""
        return Line(socket.create_connection((address, port), seconds))

    def endpoint(self, address: str, port: int) -> tuple[str, int]:
        """Return what to connect to, in order to reach a worker's port."""
        return address, port

    def for_groups(self, store: dist.Store) -> dist.Store:
        """Return the store through which process groups connect."""
        return store

    def interface(self, address: str) -> str | None:
        """Return the network interface for gloo, given this worker's address."""
        return network.interface_of(address)

    def hosts(self) -> dict[str, dict[str, Any]]:
        """Return what the gateway knows of each other host, by its address."""
        return {}

    def describe(self, address: str, port: int) -> str:
        """Return the address and the port that a user would have to open, to reach this worker's port."""
        return f"{address}, port {port}"

    def close(self) -> None:
        """Release what ``open_for`` has made."""


class TunnelledRoutes(Routes):
    """Connections through the gateways, on which an address names a gateway."""

    is_encrypted = True

    def __init__(self, gateway_client: GatewayClient, is_first_host: bool = False) -> None:
        self._gateway, self._is_first_host = gateway_client, is_first_host
        self.own_address = f"{_PREFIX}{gateway_client.host}"
        self._stores: list[TunnelledStore] = []

    def listen(self, placement: Placement, is_rendezvous: bool = True) -> socket.socket:
        listener = network.listen(LOOPBACK, 0)
        port = listener.getsockname()[1]
        self._gateway.ask("expose", _RENDEZVOUS if is_rendezvous else port, port)
        return listener

    def job_port(self, placement: Placement, listener: socket.socket) -> int:
        return placement.port

    def find(self, address: str, port: int, seconds: float) -> tuple[socket.socket, str, str, tuple[str, int]]:
        if not address.startswith(_PREFIX):
            address = self.own_address if self._is_first_host else self.gateway_at(address, port)
        probe = self.line(address, _RENDEZVOUS, seconds).connection
        return probe, self.own_address, address, self.endpoint(address, _RENDEZVOUS)

    def gateway_at(self, address: str, port: int) -> str:
        host, problem, is_hopeless = self._gateway.ask("find", address, port)
        if host is not None:
            return f"{_PREFIX}{host}"
        if is_hopeless:
            raise ConfigurationError(
                f"The job at {address}, port {port}, cannot be used: {problem}.", on_all_workers=True
            )
        raise OSError(problem) if problem else BlockingIOError("it has not answered yet")

    def line(self, address: str, port: int, seconds: float) -> Line:
        if address == self.own_address:
            return super().line(*self.endpoint(address, port), seconds)
        connection = socket.create_connection(self._forward(address, port, is_watching=True), seconds)
        news = b""
        with suppress(OSError):
            news = connection.recv(1)
        if news == gateway.OPENED:
            return Line(connection, gateway.ENDED)
        connection.close()
        raise ConnectionRefusedError("no job runs there") if news else TimeoutError("it does not answer")

    def endpoint(self, address: str, port: int) -> tuple[str, int]:
        if address != self.own_address:
            return self._forward(address, port, is_watching=False)
        if (own := port or self._gateway.ask("exposed", _RENDEZVOUS)) is None:
            raise ConnectionRefusedError("no job runs there")
        return LOOPBACK, own

    def for_groups(self, store: dist.Store) -> dist.Store:
        # torch holds only the C++ half of a store that is written in Python. Groups keep it for their subgroups.
        self._stores = [*self._stores[-3:], TunnelledStore(store, self._gateway)]
        return self._stores[-1]

    def interface(self, address: str) -> str | None:
        return network.loopback_interface()

    def hosts(self) -> dict[str, dict[str, Any]]:
        with suppress(OSError):
            return {f"{_PREFIX}{each['host']}": each for each in self._gateway.ask("hosts")}
        return {}

    def describe(self, address: str, port: int) -> str:
        known = self.hosts().get(address)
        return super().describe(known["address"], known["port"]) if known else "an address that is not known"

    def close(self) -> None:
        if os.environ.get(_GATEWAY) == self._gateway.path:
            del os.environ[_GATEWAY]
        self._gateway.close()

    def _forward(self, address: str, port: int, is_watching: bool) -> tuple[str, int]:
        return LOOPBACK, self._gateway.ask("forward", int(address.removeprefix(_PREFIX)), port, is_watching)


_current: tuple[int, Routes] = 0, Routes()


def current() -> Routes:
    return _current[1]


def use(routes: Routes) -> None:
    global _current
    _current = os.getpid(), routes


def close() -> None:
    owner, routes = _current
    use(Routes())
    if owner == os.getpid():
        routes.close()


def check(placement: Placement) -> None:
    """Raise if the job would be open to strangers, or if its token cannot take effect."""
    has_token = tokens.from_environment() is not None
    if placement.most_hosts and not has_token:
        problem = f"With NNODES=MIN:MAX any host may join, so the job needs a token. {tokens.HOW_TO_MAKE}"
    elif has_token and placement.started_by == "init_process_group" and placement.world_size > 1:
        problem = _GROUP_EXISTS  # Its hosts are not known.
    elif not placement.spans_hosts:
        return
    elif not has_token:
        return private_network.check(placement.address)
    elif dist.is_torchelastic_launched():
        problem = (
            f"{tokens.VARIABLE} cannot protect a job under torchrun, whose own store is open to anyone. Start each "
            "host with `python` instead, and set MASTER_ADDR, MASTER_PORT, NNODES and NODE_RANK."
        )
    elif dist.is_initialized() and not current().is_encrypted:
        problem = _GROUP_EXISTS
    else:
        return
    raise ConfigurationError(problem, on_all_workers=True)


def open_for(placement: Placement, patience: float) -> None:
    """If the job has a token and several hosts, connect to this host's gateway. The host's first process starts it."""
    check(placement)
    close()
    if not placement.spans_hosts or tokens.from_environment() is None:
        return
    if (path := os.environ.get(_GATEWAY)) is not None:
        own = GatewayClient(path, 0)
    else:
        place = repr((client.host_name(), placement.address, placement.port, placement.node_rank)).encode()
        path = client.socket_path(uuid.uuid4().hex[:16] if placement.started_by is None else f"{zlib.crc32(place):x}")
        own = GatewayClient(path, patience) if placement.local_rank else GatewayClient.start(path, _door(placement))
        own.ask("find", placement.address, placement.port)
        os.environ[_GATEWAY] = path
    own.watch(_exit_without_gateway)
    use(TunnelledRoutes(own, is_first_host=placement.host_id == 0))


def _door(placement: Placement) -> socket.socket:
    """Open the host's one public port. Hosts that share a machine with another take any free port instead."""
    if placement.host_id == 0:
        return network.listen(placement.address, placement.port, on_both_families=True)
    try:
        if not network.is_own_address(placement.address):
            return network.listen(placement.address, placement.port, on_both_families=True)
    except ConfigurationError:
        log.warning(f"Port {placement.port} is taken on this host, so a firewall may let it only dial out.")
    return network.listen(placement.address, 0, on_both_families=True)


def _exit_without_gateway() -> None:
    print("This host's gateway has ended, so it cannot reach the other hosts.", file=sys.stderr)
    process.exit_now(1)
