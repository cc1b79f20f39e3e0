"""Runs a gateway: ``__main__.py NAME CLIENTS_FD [LISTENER_FD]``. It is run by its path, so that torch is not loaded."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import types
from contextlib import suppress
from pathlib import Path


def main(name: str, clients: str, listener: str | None = None) -> None:
    # An empty package in place of the real one, whose imports take seconds and hundreds of megabytes.
    package = sys.modules["lightning_distrain"] = types.ModuleType("lightning_distrain")
    package.__path__ = [str(Path(__file__).parents[1])]
    from lightning_distrain.tunnel import tokens
    from lightning_distrain.tunnel.gateway import Gateway

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Workers that are asked to stop need the gateway until they have.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    local, public = (
        socket.socket(fileno=int(clients)),
        None if listener is None else socket.socket(fileno=int(listener)),
    )
    gateway = Gateway(name, 0 if public is None else public.getsockname()[1], tokens.from_environment() or "")
    path = local.getsockname()
    try:
        asyncio.new_event_loop().run_until_complete(gateway.run(local, public))
    finally:
        Path(path).unlink(missing_ok=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
