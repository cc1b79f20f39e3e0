"""Brings the workers together at a c10d store, and checks that they agree on the job's shape."""

import json
import socket
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.membership import attempts, network, private_network, routes
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.status import Whereabouts, device_name
from lightning_distrain.tunnel import tokens
from lightning_distrain.tunnel.client import host_name
from lightning_distrain.tunnel.frames import BANNER_START

Result = TypeVar("Result")
PROTOCOL = 4
"""The version of what workers send each other. Raise it with any change, and keep it first in the stored lists."""
OTHER_RELEASE = "The hosts run releases of lightning_distrain that cannot work together. Install the same on all."
_QUIET_SECONDS = 5.0
_HAS_LIBUV = sys.platform != "win32"
"""On Windows, torch's store is built without libuv, and refuses its own default."""
_NO_FIRST = ". To start a job, the host at that address needs NODE_RANK=0"
_ONLY_FOUNDERS = ". A firewall may block the port, and a running job without a token answers only its founders"


def hosts_store(placement: Placement) -> bool:
    """Return whether this worker serves the job's store. Worker 0 does, unless torchrun's agent has one."""
    return placement.rank == 0 and not placement.is_alone and not attempts.store_is_torchruns()


class Connection(NamedTuple):
    store: dist.Store
    own_address: str
    address: str


class Rendezvous:
    """One worker's arrival at the first host's store, where the founders of a job sign in."""

    def __init__(self, placement: Placement, timeout: float) -> None:
        self.first: Connection | None = None
        self._placement, self._timeout = placement, timeout
        self._keys = [f"member/{rank}" for rank in range(placement.world_size)]
        self._signed_in_at: Connection | None = None
        self._reached: Connection | None = None
        """The connection to the whole store, until this worker knows which of its keys are this attempt's."""
        self._ticket: attempts.Ticket | None = None
        self._refusal, self._reported = "it has gone away", ""
        self._quiet_until = time.monotonic() + _QUIET_SECONDS

    def until(
        self, attempt: Callable[[], Result | None], missing: Callable[[], CommunicationError] | None = None
    ) -> Result:
        """Repeat ``attempt`` until it has a result. Raise, naming who is missing, if the time-out comes first."""
        placement, deadline = self._placement, time.monotonic() + self._timeout
        while (result := attempt()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if result is not None:
            return result
        limit = f"within timeouts.startup={self._timeout:g} s"
        if self.first is None and self._reached is None:
            raise CommunicationError(
                f"Worker {placement.rank} on {host_name()} did not reach worker 0 at MASTER_ADDR={placement.address}, "
                f"MASTER_PORT={placement.port} {limit}: {self._refusal}."
            )
        if missing is not None:
            raise missing()
        absent = [0]  # All wait for worker 0's shape.
        if self.first is not None and self.first.store.check(["shape"]):
            absent = [rank for rank, key in enumerate(self._keys) if not self.first.store.check([key])]
        hint = " Under SLURM, start the script with srun." if "SLURM" in (placement.started_by or "") else ""
        raise CommunicationError(
            f"Worker(s) {absent} of {placement.world_size} did not arrive {limit}. "
            f"A job starts with all of its workers.{hint}"
        )

    def reach(self, patience: float) -> Connection | None:
        """Return the connection to the first host's store, or None if it is not ready for this worker yet."""
        placement, is_plain = self._placement, not routes.current().is_encrypted
        try:
            if self.first is None and placement.spans_hosts and is_plain:
                private_network.check(placement.address)
            self.first = self.first or self._enter(patience)
        except OSError as error:
            self._refusal = str(error) + _ONLY_FOUNDERS * (is_plain and isinstance(error, TimeoutError))
            self._refusal += _NO_FIRST * (placement.most_hosts > 0 and "nothing listens" in self._refusal)
            if self._refusal != self._reported and time.monotonic() > self._quiet_until and not placement.local_rank:
                log.warning(f"Waiting for {placement.address}, port {placement.port}: {self._refusal}.")
                self._reported = self._refusal
            time.sleep(0.04)  # Each attempt looks the name up again.
        return self.first

    def addresses(self) -> list[str]:
        """Return all IP addresses of the founders, who must have signed in."""
        assert self.first is not None
        return sorted(set(self.first.store.get("addresses").decode().split()))

    def sign_in(self, entry: str, may_repeat: bool = False) -> list[bytes] | None:
        """Leave ``entry`` in the store, and return all workers' entries, or None while some are missing."""
        assert self.first is not None
        store, placement = self.first.store, self._placement
        if self._ticket is not None and placement.rank == 0:
            self._ticket.attempt()
        if self._signed_in_at is not self.first and (placement.rank == 0 or store.check(["shape"])):
            self._signed_in_at = self.first
            if placement.node_rank:
                store.set("first_address", self.first.address)
            addresses = "".join(f"{each} " for each in private_network.own_addresses() if placement.spans_hosts)
            store.append("addresses", addresses)  # type: ignore[attr-defined]
            problem = _objection(store, placement, may_repeat)
            store.set("objection" if problem else self._keys[placement.rank], problem or entry)
        if store.check(["objection"]):
            problem = store.get("objection").decode()
            if placement.rank == 0:
                time.sleep(0.5)  # The store may end with this process, and the others have yet to read it.
            raise ConfigurationError(problem, on_all_workers=True)
        return store.multi_get(self._keys) if store.check(self._keys) else None

    def first_address(self) -> str | None:
        """Return the address at which other hosts have reached the first, whose name often means loopback there."""
        assert self.first is not None
        return self.first.store.get("first_address").decode() if self.first.store.check(["first_address"]) else None

    def _enter(self, patience: float) -> Connection | None:
        """Return the connection to this attempt's keys, or None while worker 0 has not said which those are."""
        placement = self._placement
        reached, self._reached = self._reached, None  # After an error, the next call connects again.
        if reached is None:
            reached = _dial(placement.address, placement.port, patience)
            if attempts.store_is_torchruns():
                self._ticket = attempts.Ticket(reached.store, placement.rank == 0, self._ticket)
        if (attempt := 0 if self._ticket is None else self._ticket.attempt()) is None:
            self._reached = reached
            return None
        return reached._replace(store=attempts.keys_of(reached.store, attempt))


def meet(
    placement: Placement, device: torch.device, listener: socket.socket | None, timeout: float
) -> tuple[dist.Store, str | None, list[Whereabouts]]:
    """Wait until every worker has arrived. Return the store, the interface on which the others reach this worker,
    and where all are."""
    if placement.world_size == 1:
        return dist.HashStore(), network.loopback_interface(), []
    meeting = Rendezvous(placement, timeout)
    own = routes.current()
    with nullcontext() if listener is None else listener.dup() as door:
        if listener is not None:
            address = own.own_address if own.is_encrypted else local_address(listener)[0]
            meeting.first = Connection(attempts.keys_of(serve(listener, timeout)), address, address)
        try:
            store, address, _ = meeting.until(lambda: meeting.reach(timeout))
            entry = json.dumps(Whereabouts(placement.host_id, host_name(), address, device_name(device)))
            workers = [Whereabouts(*json.loads(each)) for each in meeting.until(lambda: meeting.sign_in(entry))]
            address = address if placement.node_rank else meeting.first_address() or address
            if door is not None and placement.spans_hosts:
                private_network.admit_only(door, meeting.addresses())
        except dist.DistError as error:
            raise CommunicationError(f"Worker 0 went away while the job was starting: {first_line(error)}") from None
    return store, own.interface(address) if placement.spans_hosts else network.loopback_interface(), workers


def connect(address: str, port: int, patience: float, may_be_torchruns: bool = True) -> Connection:
    """Connect to the store of the job that has started last at this place, or raise ``OSError``."""
    reached = _dial(address, port, patience)
    attempt = attempts.latest(reached.store)[0] if may_be_torchruns else 0
    return reached._replace(store=attempts.keys_of(reached.store, attempt))


def _dial(address: str, port: int, patience: float) -> Connection:
    """Connect to a store, or raise ``OSError``. A plain socket tries first, as torch's client logs its failures."""
    probe, own, theirs, place = routes.current().find(address, port, min(patience / 2, 5))
    with probe:
        try:
            store = client_of(*place, timedelta(seconds=patience))
        except RuntimeError:
            with suppress(OSError):
                if probe.recv(len(BANNER_START)) == BANNER_START:
                    raise ConfigurationError(tokens.missing_for(address, port), on_all_workers=True) from None
            raise
    return Connection(store, own, theirs)


def client_of(address: str, port: int, timeout: timedelta) -> dist.Store:
    return dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False, use_libuv=_HAS_LIBUV)


def serve(listener: socket.socket, timeout: float) -> dist.Store:
    """Serve a store on this socket, for as long as the returned object is kept."""
    return dist.TCPStore(
        *local_address(listener),
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=_HAS_LIBUV,
    )


def local_address(listener: socket.socket) -> tuple[str, int]:
    """Return the address and the port at which this host reaches the socket."""
    address, port = listener.getsockname()[:2]
    if address == "::" and not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        address = "0.0.0.0"  # Containers often lack ::1.
    return {"::": "::1", "0.0.0.0": "127.0.0.1"}.get(address, address), port


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _objection(store: dist.Store, placement: Placement, may_repeat: bool) -> str | None:
    """Return why this worker does not fit the job that worker 0 has described, or None."""
    own = json.dumps([PROTOCOL, placement.world_size, placement.num_hosts])
    protocol, *shape = json.loads(store.compare_set("shape", "", own))
    if protocol != PROTOCOL:
        return OTHER_RELEASE
    world_size, num_hosts = shape
    if world_size != placement.world_size:
        return (
            f"The hosts disagree on the job: the first expects {world_size} workers on {num_hosts} host(s), but "
            f"NODE_RANK={placement.node_rank} expects {placement.world_size} on {placement.num_hosts}. "
            "Use the same devices, num_nodes, num_workers and WORLD_SIZE everywhere."
        )
    if store.add(f"rank/{placement.rank}", 1) > 1 and not may_repeat:
        return f"Two workers claim rank {placement.rank}. Each host needs its own NODE_RANK, each worker its own RANK."
    return None
