"""Starts a host's gateway, and asks it for connections."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.tunnel.frames import printable
from lightning_distrain.tunnel.gateway import LINGER_SECONDS


def host_name() -> str:
    return printable(socket.gethostname())


def socket_path(key: str) -> str:
    """Return a path for a gateway's socket, in a folder that only this user can enter."""
    if not hasattr(socket, "AF_UNIX"):
        raise ConfigurationError("A job with a token is reached through Unix sockets, which Windows lacks. Use WSL 2.")
    folder = Path(tempfile.gettempdir()) / f"distrain-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise ConfigurationError(f"{folder} must belong to this user alone. Remove it, or set TMPDIR to another place.")
    return str(folder / key)


class GatewayClient:
    """One process's connection to its host's gateway. The gateway ends when the last of these has closed."""

    def __init__(self, path: str, patience: float, process: subprocess.Popen[bytes] | None = None) -> None:
        self.path, self._process, self._lock, self._is_closed = path, process, threading.Lock(), False
        self._connection, self._idle = _connect(path, patience), _connect(path, patience)
        self._replies = self._connection.makefile("rb")
        self.host: int = self.ask("host")

    @classmethod
    def start(cls, path: str, listener: socket.socket | None) -> Self:
        """Start a gateway that takes over ``listener``, and connect to it."""
        Path(path).unlink(missing_ok=True)
        with socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as clients:
            sockets = [each.fileno() for each in (clients, listener) if each is not None]
            command = [sys.executable, "-P", str(Path(__file__).with_name("__main__.py")), host_name()]
            # In a session of its own, it has its own share of busy cores, and it can still report the workers' end.
            process = subprocess.Popen(
                [*command, *map(str, sockets)], pass_fds=sockets, stdin=subprocess.DEVNULL, start_new_session=True
            )
        if listener is not None:
            listener.close()
        return cls(path, 0, process)

    def ask(self, *request: object) -> Any:
        with self._lock, suppress(OSError, ValueError):
            self._connection.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(self._replies.readline())
        raise OSError("this host's gateway has ended")

    def watch(self, on_loss: Callable[[], object]) -> None:
        """Call ``on_loss`` in another thread if the gateway ends before ``close``."""

        def wait() -> None:
            with suppress(OSError):
                self._idle.recv(1)
            if not self._is_closed:
                on_loss()

        threading.Thread(target=wait, name="distrain-gateway", daemon=True).start()

    def close(self) -> None:
        """Disconnect. If this process has started the gateway, wait until it has delivered what was sent."""
        self._is_closed = True
        for connection in (self._connection, self._idle):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(LINGER_SECONDS + 1)


def _connect(path: str, patience: float) -> socket.socket:
    deadline = time.monotonic() + patience
    while (connection := socket.socket(socket.AF_UNIX)).connect_ex(path):
        connection.close()
        if time.monotonic() > deadline:
            raise CommunicationError("This host's gateway does not answer. The host's first worker starts it.")
        time.sleep(0.05)
    return connection
