"""An Ethernet switch with delay and loss, as not every kernel has netem: ``switch.py ONE_WAY_SECONDS LOSS PORT...``.

It runs by its path in the namespace that has the ports, and ends when its input closes.
"""

import random
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress

_SOL_PACKET, _WITH_OFFLOAD_HEADER, _IGNORE_OUTGOING, _ALL_PROTOCOLS = 263, 15, 23, 3
_TARGET, _SOURCE = slice(10, 16), slice(16, 22)
"""The addresses, behind the offload header with which 64 kB of a connection pass as one frame."""


def _attach(name: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.htons(_ALL_PROTOCOLS))
    for option in (_WITH_OFFLOAD_HEADER, _IGNORE_OUTGOING):
        port.setsockopt(_SOL_PACKET, option, 1)
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        port.setsockopt(socket.SOL_SOCKET, option, 1 << 25)
    port.bind((name, 0))
    return port


def forward(delay: float, loss: float, ports: list[socket.socket]) -> None:
    under_way: deque[tuple[float, bytes]] = deque()
    homes, dice = dict[bytes, socket.socket](), random.Random(0)
    while True:
        patience = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        if sys.stdin in (readable := select.select([sys.stdin, *ports], [], [], patience)[0]):
            return
        for port in readable:
            with suppress(OSError):
                while frame := port.recv(1 << 17):
                    homes[frame[_SOURCE]] = port
                    if dice.random() >= loss:
                        under_way.append((time.monotonic() + delay, frame))
        while under_way and under_way[0][0] <= time.monotonic():
            _, frame = under_way.popleft()
            home = homes.get(frame[_TARGET])
            for port in [home] if home else set(ports) - {homes[frame[_SOURCE]]}:
                with suppress(OSError):
                    port.send(frame)


if __name__ == "__main__":
    attached = list(map(_attach, sys.argv[3:]))
    print("ready", flush=True)
    forward(float(sys.argv[1]), float(sys.argv[2]), attached)
