"""Test hosts on one Linux machine: network namespaces on a bridge, each with a rate limit and its own /dev/shm.

They live in a user namespace of their own, so no root is needed and no packet can leave them.
"""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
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
    def __init__(self, count: int, link: str | None = None) -> None:
        """``link`` is the rate at which each host sends, in tc's terms, and perhaps a round trip and a loss of packets:
        ``1gbit``, ``100mbit,50ms`` or ``100mbit,150ms,0.5%``."""
        rate, round_trip, loss = [*(link or "").split(","), "", ""][:3]
        self.count, self._rate = count, rate
        self._round_trip = float(round_trip.removesuffix("ms") or 0) / 1000
        self._loss = float(loss.removesuffix("%") or 0) / 100
        self._cleanup = ExitStack()
        self._pids: list[int] = []

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            hub = self._hub = self._enter(self._hold(["unshare", "-rn"]))
            _run(hub, "ip link add bridge0 type bridge", "ip link set bridge0 up")
            for index in range(self.count):
                self._pids.append(self._hold([*hub, "unshare", "-nmu"]))
                port = f"port{index}"
                _run(hub, f"ip link add {port} type veth peer name {INTERFACE} netns {self._pids[-1]}")
                _run(hub, f"ip link set {port} {'' if self._round_trip else 'master bridge0'} up")
                host = self.prefix(index)
                _run(host, "mount -t tmpfs tmpfs /dev/shm", "ip link set lo up", f"ip link set {INTERFACE} up")
                _run(host, f"ip address add {self.address(index)}/24 dev {INTERFACE}")
                if self._loss:  # The switch drops whole frames, so each must be one packet.
                    _run(host, f"ip link set {INTERFACE} gso_max_segs 1")
                if self._rate:
                    _run(host, f"tc qdisc add dev {INTERFACE} root tbf rate {self._rate} burst 128kb latency 400ms")
            if self._round_trip:
                switch = [sys.executable, "-P", str(Path(__file__).with_name("switch.py"))]
                ports = [f"port{index}" for index in range(self.count)]
                self._start([*hub, *switch, str(self._round_trip / 2), str(self._loss), *ports])
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, index: int) -> str:
        return f"10.77.0.{index + 1}"

    def prefix(self, index: int, directory: str = "/") -> list[str]:
        """Runs the command that follows it on a host."""
        return [*self._enter(self._pids[index]), "--mount", "--uts", f"--wd={directory}"]

    def set_link(self, index: int, up: bool) -> None:
        """At the bridge, so that the host itself sees only silence."""
        _run(self._hub, f"ip link set port{index} {'master bridge0' if up else 'nomaster'}")

    def run(self, index: int, *commands: str) -> None:
        _run(self.prefix(index), *commands)

    def open_only(self, index: int, port: int) -> None:
        """Give a host a firewall that drops every incoming connection, except those to this TCP port."""
        rules = (
            f"iif lo accept; ct state established,related accept; meta l4proto icmpv6 accept; tcp dport {port} accept"
        )
        self.run(
            index, f"nft table inet wall {{ chain in {{ type filter hook input priority 0; policy drop; {rules}; }}; }}"
        )

    def put_behind_nat(self, index: int, mapped: tuple[int, int] | None = None) -> None:
        """Make a host's address that of its router. Only the ``mapped`` outer port leads to an inner one."""
        router, inner = self.prefix(index), self._hold([*self._hub, "unshare", "-nmu"])
        self._pids[index], outside = inner, f'iifname "{INTERFACE}"'
        _run(router, f"ip link add inside type veth peer name {INTERFACE} netns {inner}", "ip link set inside up")
        _run(router, "ip address add 192.168.1.1/24 dev inside", "sysctl -qw net.ipv4.ip_forward=1")
        mapping = "" if mapped is None else f"{outside} tcp dport {mapped[0]} dnat to 192.168.1.2:{mapped[1]};"
        chains = (
            f"chain before {{ type nat hook prerouting priority -100; {mapping} }};"
            f"chain after {{ type nat hook postrouting priority 100; oifname {INTERFACE} masquerade; }};"
            f"chain in {{ type filter hook input priority 0; {outside} drop; }};"
        )
        _run(router, f"nft table ip router {{ {chains} }}")
        self.run(index, "ip link set lo up", f"ip link set {INTERFACE} up")
        self.run(index, f"ip address add 192.168.1.2/24 dev {INTERFACE}", "ip route add default via 192.168.1.1")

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
        return self._start([*unshare, "sh", "-c", "echo ready; exec cat"])

    def _start(self, command: list[str]) -> int:
        holder = self._cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if holder.stdout is None or not holder.stdout.readline():
            raise RuntimeError(f"Could not run {' '.join(command)}.")
        return holder.pid


def _run(prefix: list[str], *commands: str) -> None:
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)
