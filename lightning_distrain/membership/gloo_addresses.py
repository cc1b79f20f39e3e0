"""Leads gloo's connections between hosts through the gateways, by changing the addresses that it finds in the store.

Each gloo group listens on loopback, and leaves its ``sockaddr_in`` in the store. Of two workers, the one with the
higher address dials the other. So the peer is shown at 0.0.0.0 to the worker that should dial, which reaches its own
gateway there, and at 127.0.0.2 to the one that should wait.
"""

import re
import socket
import struct
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_distrain.tunnel.client import GatewayClient

_LISTENER = re.compile(rb"(?:\x02\x00|\x10\x02)(..)\x7f\x00\x00\x01\x00{8}", re.DOTALL)
"""A ``sockaddr_in`` on loopback, as Linux or BSD lays it out."""
_MARK = b"behind the gateway "
_HOST = struct.Struct("!Q")


class TunnelledStore(dist.Store):
    def __init__(self, store: dist.Store, gateway: GatewayClient) -> None:
        super().__init__()
        self._store, self._gateway = store, gateway

    def set(self, key: str, value: Any) -> None:
        if isinstance(value, bytes) and (found := _LISTENER.search(value)):
            self._gateway.ask("expose", port := int.from_bytes(found[1]), port)
            value = _MARK + _HOST.pack(self._gateway.host) + value
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        if not (value := self._store.get(key)).startswith(_MARK):
            return value
        [host], value = _HOST.unpack_from(value, len(_MARK)), value[len(_MARK) + _HOST.size :]
        if host == self._gateway.host or (found := _LISTENER.search(value)) is None:
            return value
        port, address = int.from_bytes(found[1]), "127.0.0.2"
        if self._gateway.host > host:
            port, address = self._gateway.ask("forward", host, port, False), "0.0.0.0"
        return value[: found.start(1)] + port.to_bytes(2) + socket.inet_aton(address) + value[found.end(1) + 4 :]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys) if timeout is None else self._store.wait(keys, timeout)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def compare_set(self, key: str, expected: Any, value: Any) -> bytes:
        return self._store.compare_set(key, expected, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(key)

    def num_keys(self) -> int:
        return self._store.num_keys()

    def clone(self) -> "TunnelledStore":
        return self
