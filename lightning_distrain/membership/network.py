"""The sockets, interfaces and threads that carry a job's traffic."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from lightning_distrain.errors import ConfigurationError


def listen(job_address: str, port: int, on_both_families: bool = False) -> socket.socket:
    """Open a socket on loopback if the job's address is there, and otherwise on every interface."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if job_address == "localhost" else job_address)
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        host = str(address) if address.is_loopback else ""
    except ValueError:
        family, host = socket.AF_INET, ""
        on_both_families = on_both_families or not _has_outer_ipv4(job_address)
    is_dual = on_both_families and not host and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if is_dual else family
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = "is in use, perhaps by another job" if error.errno == errno.EADDRINUSE else f"is refused ({error})"
        raise ConfigurationError(f"Port {port} {cause}. Set MASTER_PORT to a free port.") from None


def _has_outer_ipv4(name: str) -> bool:
    """Return whether other hosts can be expected to reach this name over IPv4."""
    try:
        found = socket.getaddrinfo(name, 0, socket.AF_INET)
    except (OSError, UnicodeError):  # It has only IPv6 addresses, or only the other hosts know it.
        return False
    return not all(ipaddress.ip_address(place[0]).is_loopback for *_, place in found)


def is_own_address(address: str) -> bool:
    try:
        family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(place)
    except OSError:
        return False
    return True


def interface_of(address: str) -> str | None:
    """Return the network interface that has this IP address, or None if none is found."""
    if ipaddress.ip_address(address).is_loopback:
        return loopback_interface()
    return _interface_with(address)


def loopback_interface() -> str:
    """Return the name of the loopback interface, which each system chooses differently."""
    return _interface_with("127.0.0.1") or "lo"


def _interface_with(address: str) -> str | None:
    names = (name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
    return next(names, None)


@contextmanager
def unhurried_threads() -> Iterator[None]:
    """Keep threads that start inside the block from preempting others when they wake (Linux's ``SCHED_BATCH``).

    gloo's socket thread spins while another thread holds a connection's lock. On busy cores it often wakes by
    preempting that very thread, and then spins for a whole time slice: a millisecond or more for each collective.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
