"""Brings the workers together at a c10d store, and checks that they agree on the job's shape."""

import json
import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.membership import network
from lightning_distrain.membership.placement import Placement

PROTOCOL = 2
"""The version of what workers send each other. Raise it with any change, and keep it first in the stored lists."""
OTHER_RELEASE = "The hosts run releases of lightning_distrain that cannot work together. Install the same on all."


def hosts_store(placement: Placement) -> bool:
    """Return whether this worker serves the job's store. Worker 0 does, unless torchrun's agent has one."""
    return placement.rank == 0 and placement.world_size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def meet(placement: Placement, listener: socket.socket | None, timeout: float) -> tuple[dist.Store, str | None]:
    """Wait until every worker has arrived. Return the store, and the interface on which the others reach this one."""
    if placement.world_size == 1:
        return dist.HashStore(), network.LOOPBACK_INTERFACE
    if listener is None:
        own_address, first_address = network.reach_first_host(placement, timeout)
        server: dist.Store = dist.TCPStore(first_address, placement.port, timeout=timedelta(seconds=timeout))
    else:
        own_address = first_address = listener.getsockname()[0].replace("0.0.0.0", "127.0.0.1")
        server = serve(listener, timeout)
    store = of_this_attempt(server)
    try:
        _register(store, placement, first_address, timeout)
        if placement.num_hosts == 1:
            return store, network.LOOPBACK_INTERFACE
        if placement.node_rank == 0:
            # The first host's name often resolves to loopback there, so use the address that the others reached.
            own_address = store.get("first_address").decode() if store.check(["first_address"]) else own_address
    except dist.DistError as error:
        raise CommunicationError(f"Worker 0 went away while the job was starting: {first_line(error)}") from None
    return store, network.interface_of(own_address)


def serve(listener: socket.socket, timeout: float) -> dist.Store:
    """Serve a store on this socket, for as long as the returned object is kept."""
    return dist.TCPStore(
        *local_address(listener),
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def local_address(listener: socket.socket) -> tuple[str, int]:
    """Return the address and the port at which this host reaches the socket."""
    address, port = listener.getsockname()[:2]
    return {"::": "::1", "0.0.0.0": "127.0.0.1"}.get(address, address), port


def of_this_attempt(store: dist.Store) -> dist.Store:
    """Prefix the store's keys with the restart count, as torchrun's store keeps the addresses of dead workers."""
    return dist.PrefixStore(f"distrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _register(store: dist.Store, placement: Placement, first_address: str, timeout: float) -> None:
    if placement.node_rank:
        store.set("first_address", first_address)
    if placement.rank == 0:
        post_shape(store, placement)
    if problem := objection(store, placement):
        store.set("objection", problem)
    else:
        store.add("arrived", 1)

    deadline = time.monotonic() + timeout
    while not problem and store.add("arrived", 0) < placement.world_size:
        time.sleep(0.01)
        if store.check(["objection"]):
            problem = store.get("objection").decode()
        elif time.monotonic() > deadline:
            missing = [rank for rank in range(placement.world_size) if not store.check([f"rank/{rank}"])]
            hint = " Under SLURM, start the script with srun." if "SLURM" in (placement.started_by or "") else ""
            raise CommunicationError(
                f"Worker(s) {missing} of {placement.world_size} did not arrive within "
                f"timeouts.startup={timeout:g} s.{hint}"
            )
    if problem:
        if placement.rank == 0:
            time.sleep(0.5)  # The store ends with this process, and the others have yet to read it.
        raise ConfigurationError(problem, on_all_workers=True)


def post_shape(store: dist.Store, placement: Placement) -> None:
    store.compare_set("shape", "", json.dumps([PROTOCOL, placement.world_size, placement.num_hosts]))


def objection(store: dist.Store, placement: Placement, may_repeat: bool = False) -> str | None:
    protocol, *shape = json.loads(store.get("shape"))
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
