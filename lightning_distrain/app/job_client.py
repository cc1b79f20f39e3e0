"""Asks a running job for its status, through any of its hosts."""

import json
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.membership import private_network, rendezvous, routes, status
from lightning_distrain.membership.elastic import process_groups, rendezvous_server
from lightning_distrain.membership.elastic.heartbeat import store_of
from lightning_distrain.membership.rendezvous import Result
from lightning_distrain.tunnel import client, tokens
from lightning_distrain.tunnel.frames import BANNER_START

_PATIENCE_SECONDS = 20.0
_CONNECT_SECONDS = 5.0
_BANNER_SECONDS = 2.0
_POLL_SECONDS = 0.05


class JobClient:
    def __init__(self, address: str, port: int) -> None:
        self._address, self._port, self._place = address, port, f"{address}, port {port}"
        self._store: dist.Store | None = None
        self._others: list[str] = []
        """The job's hosts, which are asked if the first is lost."""
        self._first_address: str | None = address
        """Where the first host is reached. Behind a gateway, it does not know that itself."""
        process_groups.quieten()
        if not self._has_gateway():
            private_network.check(address)
        elif tokens.from_environment() is None:
            raise ConfigurationError(tokens.missing_for(address, port))
        else:
            gateway = client.GatewayClient.start(client.socket_path(uuid.uuid4().hex[:16]), None)
            routes.use(routes.TunnelledRoutes(gateway))

    def close(self) -> None:
        self._store = None
        routes.close()

    def status(self, asks_to_stop: bool = False) -> dict[str, Any]:
        deadline, problem = time.monotonic() + _PATIENCE_SECONDS, ""
        while time.monotonic() < deadline:
            try:
                return _patiently(lambda: self._ask(asks_to_stop))
            except RuntimeError as error:
                cause = error.args[0] if error.args else error
                if isinstance(cause, ConfigurationError):
                    raise cause from None
                self._store, problem = None, str(cause) if isinstance(cause, OSError) else "it does not answer"
                time.sleep(_POLL_SECONDS)
        raise CommunicationError(f"There is no status from {self._place}: {problem}.")

    def request_stop(self) -> dict[str, Any]:
        return self.status(asks_to_stop=True)

    def wait_for_end(self) -> dict[str, Any] | None:
        """Return the last status of a job that is stopping, or None if it ends without one."""
        store = self._store
        assert store is not None
        with suppress(RuntimeError):
            while (last := json.loads(_patiently(lambda: store.get(status.ANSWER)))[1])["state"] != "ended":
                time.sleep(_POLL_SECONDS)
            store.set(status.SEEN, "")
            return dict(last)
        return None

    def _has_gateway(self) -> bool:
        try:
            probe = socket.create_connection((self._address, self._port), _CONNECT_SECONDS)
        except OSError as error:
            raise CommunicationError(f"No job was reached at {self._place}: {error.strerror or error}.") from None
        with probe, suppress(OSError):
            probe.settimeout(_BANNER_SECONDS)
            return probe.recv(len(BANNER_START)) == BANNER_START
        return False

    def _ask(self, asks_to_stop: bool) -> dict[str, Any]:
        store = self._store or self._first_workers_store()
        if asks_to_stop:
            store.add(status.STOP, 1)
        number, deadline = store.add(status.QUESTIONS, 1), time.monotonic() + _CONNECT_SECONDS
        while time.monotonic() < deadline:
            if store.check([status.ANSWER]) and (answer := json.loads(store.get(status.ANSWER)))[0] >= number:
                self._store = store
                for first in answer[1]["hosts"][:1]:
                    first["address"] = first["address"] or self._first_address
                return dict(answer[1])
            time.sleep(_POLL_SECONDS)
        raise OSError("its first worker does not answer")

    def _first_workers_store(self) -> dist.Store:
        addresses = [self._address, *self._others]
        self._others = self._others[1:]
        for address in addresses[:2]:
            try:
                server = rendezvous.connect(address, self._port, _CONNECT_SECONDS).store
                break
            except OSError:
                if address == addresses[:2][-1]:
                    raise
        if (note := rendezvous_server.read_note(server)) is None:
            if server.check([rendezvous_server.OWNER]):
                raise ConfigurationError(f"The job at {self._place}, has not started yet. It is waiting for its hosts.")
            return server
        self._others = list(dict.fromkeys(member.address for member in reversed(note.view.members)))
        first = note.view.members[0]
        routes.current().line(first.address, first.port, _CONNECT_SECONDS).connection.close()
        self._first_address = routes.current().hosts().get(first.address, {}).get("address")
        return store_of(first, timedelta(seconds=_CONNECT_SECONDS))


def _patiently(ask: Callable[[], Result]) -> Result:
    """Ask in a thread, as a store's client ignores its time-out if the other host has vanished."""
    return process_groups.abandonable(ask, _PATIENCE_SECONDS / 2, lambda: False)
