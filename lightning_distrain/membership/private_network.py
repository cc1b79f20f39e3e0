"""What protects a job without a token: it talks only to private addresses, and once it runs only to its founders."""

import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

import psutil

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.tunnel import tokens

VARIABLE = "DISTRAIN_TRUSTED_NETWORKS"
_LOOPBACK = ("127.0.0.0/8", "::1")
_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "fc00::/7", "fe80::/10")
# Classic BPF, from linux/filter.h.
_SO_ATTACH_FILTER, _IP_HEADER, _LOAD, _AND, _IF_EQUAL, _RETURN, _ALL = 26, 0xFFF00000, 0x20, 0x54, 0x15, 6, 0xFFFFFFFF
_SOURCE_OFFSET = {4: 12, 6: 8}

Network = IPv4Network | IPv6Network


def trusted_networks() -> list[Network]:
    try:
        named = os.environ.get(VARIABLE, "").replace(",", " ").split()
        return [ip_network(each, strict=False) for each in (*_LOOPBACK, *_PRIVATE, *named)]
    except ValueError as error:
        raise ConfigurationError(f"{VARIABLE} must list networks such as 192.0.2.0/24: {error}.") from None


def check(address: str) -> None:
    """Raise if this name or address is only on the public internet. A name that is not known yet passes."""
    with suppress(OSError, UnicodeError):
        found = [str(each[4][0]) for each in socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)]
        if not any(ip_address(each) in network for each in found for network in trusted_networks()):
            named = address if address in found else f"{address} ({found[0]})"
            raise ConfigurationError(
                f"{named} is a public address, and without a token anyone could read or join the job. "
                f"{tokens.HOW_TO_MAKE} If a firewall keeps strangers out of that network, name it in {VARIABLE}.",
                on_all_workers=True,
            )


def own_addresses() -> list[str]:
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    found = (ip_address(each.address) for each in entries if each.family in (socket.AF_INET, socket.AF_INET6))
    return [str(each) for each in found if not each.is_loopback and not (each.version == 6 and each.is_link_local)]


def admit_only(listener: socket.socket, addresses: Iterable[str] | None) -> None:
    """Have Linux drop new connections from all but these addresses and loopback. None admits all trusted networks."""
    if sys.platform != "linux":
        return
    networks = trusted_networks() if addresses is None else [ip_network(each) for each in {*_LOOPBACK, *addresses}]
    program = [*(step for network in networks for step in _accepting(network)), (_RETURN, 0, 0, 0)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    try:
        place = struct.pack("HP", min(len(program), 0xFFFF), ctypes.addressof(code))
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, place)
    except OSError as error:  # Some sandboxes have no filters, and the kernel limits their size.
        _warn_once(f"Other private addresses than the founders' can reach this job ({error}). {tokens.HOW_TO_MAKE}")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _accepting(network: Network) -> list[tuple[int, int, int, int]]:
    """Return the instructions that accept a packet from this network, and otherwise go on behind them."""
    words = (struct.iter_unpack("!I", each.packed) for each in (network.netmask, network.network_address))
    tests = [(0, 0xF0000000, network.version << 28)]
    for index, ((mask,), (value,)) in enumerate(zip(*words, strict=True)):
        tests.append((_SOURCE_OFFSET[network.version] + 4 * index, mask, value))
    steps = [(_RETURN, 0, 0, _ALL)]
    for offset, mask, value in tests:
        steps = [(_LOAD, 0, 0, _IP_HEADER + offset), (_AND, 0, 0, mask), (_IF_EQUAL, 0, len(steps), value), *steps]
    return steps
