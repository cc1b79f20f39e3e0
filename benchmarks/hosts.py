"""Test hosts on one Linux machine: network namespaces on a bridge, each with a rate limit and its own /dev/shm.

They live in a user namespace of their own, so no root is needed and no packet can leave them.
"""

import shutil
import subprocess
from contextlib import ExitStack
from typing import Self

INTERFACE = "eth0"


def unavailable() -> str | None:
    """Why this machine cannot make test hosts, if it cannot."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if shutil.which(tool) is None]:
        return f"Test hosts need Linux with util-linux and iproute2; not on the PATH: {', '.join(missing)}."
    probe = subprocess.run(["unshare", "-rn", "true"], capture_output=True, text=True, check=False)
    return f"Test hosts need user namespaces: {probe.stderr.strip()}" if probe.returncode else None


def bytes_sent() -> int:
    """By the interface's own counter, on the host that the caller runs on."""
    with open("/proc/self/net/dev") as table:
        rows = (line.replace(":", " ").split() for line in table)
        return next(int(row[9]) for row in rows if row[0] == INTERFACE)


class Hosts:
    def __init__(self, count: int, rate: str | None = None) -> None:
        """``rate`` limits what each host sends, in tc's terms: ``100mbit``, ``1gbit``."""
        self.count, self._rate = count, rate
        self._cleanup = ExitStack()
        self._pids: list[int] = []

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            hub = self._hub = self._enter(self._hold(["unshare", "-rn"]))
            _run(hub, "ip link add bridge0 type bridge", "ip link set bridge0 up")
            for index in range(self.count):
                self._pids.append(self._hold([*hub, "unshare", "-nm"]))
                port = f"port{index}"
                _run(hub, f"ip link add {port} type veth peer name {INTERFACE} netns {self._pids[-1]}")
                _run(hub, f"ip link set {port} master bridge0 up")
                host = self.prefix(index)
                _run(host, "mount -t tmpfs tmpfs /dev/shm", "ip link set lo up", f"ip link set {INTERFACE} up")
                _run(host, f"ip address add {self.address(index)}/24 dev {INTERFACE}")
                if self._rate is not None:
                    _run(host, f"tc qdisc add dev {INTERFACE} root tbf rate {self._rate} burst 128kb latency 400ms")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, index: int) -> str:
        return f"10.77.0.{index + 1}"

    def prefix(self, index: int, directory: str = "/") -> list[str]:
        """Runs the command that follows it on a host."""
        return [*self._enter(self._pids[index]), "--mount", f"--wd={directory}"]

    def set_link(self, index: int, up: bool) -> None:
        """At the bridge, so that the host itself sees only silence."""
        _run(self._hub, f"ip link set port{index} {'master bridge0' if up else 'nomaster'}")

    def variables(self, index: int) -> dict[str, str]:
        return {
            "MASTER_ADDR": self.address(0),
            "MASTER_PORT": "29500",
            "NNODES": str(self.count),
            "NODE_RANK": str(index),
        }

    def _enter(self, pid: int) -> list[str]:
        return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]

    def _hold(self, unshare: list[str]) -> int:
        """A process that keeps namespaces alive until its input closes, as it does however we end."""
        command = [*unshare, "sh", "-c", "echo ready; exec cat"]
        holder = self._cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if holder.stdout is None or not holder.stdout.readline():
            raise RuntimeError(f"Could not run {' '.join(unshare)}.")
        return holder.pid


def _run(prefix: list[str], *commands: str) -> None:
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)
