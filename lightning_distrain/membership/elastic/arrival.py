"""Brings a worker to its job: it founds one together with the others, or finds the running one."""

import json
import os
import socket
import time
import uuid
from dataclasses import replace

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.membership import network, process, rendezvous
from lightning_distrain.membership.elastic import rendezvous_server
from lightning_distrain.membership.elastic.heartbeat import RECORD
from lightning_distrain.membership.elastic.rendezvous_server import Note
from lightning_distrain.membership.elastic.view import Member
from lightning_distrain.membership.placement import LOOPBACK, Placement

_REACH_SECONDS = 10


def arrive(placement: Placement, timeout: float) -> tuple[Member, dist.Store, Note]:
    """Return this worker, the store that it now serves, and the note of the view that it founds or has to join."""
    listener, given = network.listen(replace(placement, port=0)), os.environ.pop(process.SUPERVISED, "")
    address, port = listener.getsockname()[:2]
    me = Member(
        given or uuid.uuid4().hex,
        placement.rank,
        placement.node_rank,
        address,
        port,
        rendezvous_server.command_of(placement),
    )
    os.environ.pop(rendezvous_server.COMMAND, None)
    store = rendezvous.serve(listener, timeout)
    store.set(RECORD, json.dumps({"id": me.id}))
    if placement.world_size == 1:
        return me, store, Note.of_founders([me])
    me, note = _find_job(placement, me, bool(given), process.is_replacement(), timeout)
    return me, store, note


def _find_job(
    placement: Placement, me: Member, has_own_server: bool, replaces: bool, timeout: float
) -> tuple[Member, Note]:
    """Wait for the job. Return ``me`` with its address, and the note of the view that it founds or has to join."""
    deadline, first, own = time.monotonic() + timeout, None, None
    while time.monotonic() < deadline:
        try:
            if has_own_server and placement.node_rank:
                own = own or rendezvous_server.connect(LOOPBACK, placement.port)
            if own and (note := _checked_note(own.store, placement)) and me.id not in note.view.ids:
                return me._replace(address=note.reached_at), note
            if first is None and (first := rendezvous_server.connect(placement.address, placement.port)):
                me = me._replace(address=first.own_address)
                _register(first, placement, me, replaces)
            if first and (found := _outcome(first.store, placement, me)):
                if found[0] in found[1].view.members:
                    _check_reach(first.store, *found)
                return found
        except dist.DistError:
            first = own = None
        time.sleep(0.01)
    if first is None:
        raise CommunicationError(
            f"Worker {placement.rank} did not reach the first host at MASTER_ADDR={placement.address}, "
            f"MASTER_PORT={placement.port} within timeouts.startup={timeout:g} s, and no running job found it."
        )
    missing = [slot for slot in range(placement.world_size) if not first.store.check([f"member/{slot}"])]
    raise CommunicationError(
        f"Worker(s) {missing} of {placement.world_size} did not arrive within timeouts.startup={timeout:g} s. "
        "With min_workers too, a job starts with all of its workers."
    )


def _register(first: rendezvous_server.Connection, placement: Placement, me: Member, replaces: bool) -> None:
    store = first.store
    if store.check(["founders"]) or store.check([rendezvous_server.NOTE]):
        return
    if placement.node_rank:
        store.set("first_address", first.address)
    rendezvous.post_shape(store, placement)
    if problem := rendezvous.objection(store, placement, may_repeat=replaces):
        store.set("objection", problem)
    else:
        store.set(f"member/{me.slot}", json.dumps(me))


def _outcome(store: dist.Store, placement: Placement, me: Member) -> tuple[Member, Note] | None:
    if store.check(["objection"]):
        raise ConfigurationError(store.get("objection").decode(), on_all_workers=True)
    keys = [f"member/{slot}" for slot in range(placement.world_size)]
    if store.check(keys) and not store.check(["founders"]):
        members = [Member(*json.loads(entry)) for entry in store.multi_get(keys)]
        if store.check(["first_address"]):
            # The first host's own name often resolves to loopback there.
            address = store.get("first_address").decode()
            members = [each if each.host else each._replace(address=address) for each in members]
        store.compare_set("founders", "", json.dumps(members))
    note = _checked_note(store, placement)
    founders = [Member(*each) for each in json.loads(store.get("founders"))] if store.check(["founders"]) else []
    if found := next((each for each in founders if each.id == me.id), None):
        return found, Note.of_founders(founders)
    if note is None:
        return None
    return me if placement.node_rank else me._replace(address=note.reached_at), note


def _checked_note(store: dist.Store, placement: Placement) -> Note | None:
    if (note := rendezvous_server.read_note(store)) and note.size != placement.world_size:
        raise ConfigurationError(
            f"A job of {note.size} workers is running at port {placement.port}, but this worker is one of "
            f"{placement.world_size}. To join it, use the command that started it."
        )
    return note


def _check_reach(store: dist.Store, me: Member, note: Note) -> None:
    """Raise unless all founders can reach each other. Otherwise each would take the others for dead."""
    for other in (each for each in note.view.members if each.host != me.host):
        try:
            socket.create_connection((other.address, other.port), _REACH_SECONDS).close()
        except OSError as error:
            problem = (
                f"Worker {me.slot} cannot reach worker {other.slot} at {other.address}, port {other.port}: {error}. "
                "Between hosts, every TCP port must be open. In Docker, use --network=host."
            )
            store.compare_set("unreached", "", problem)
            break
    store.set(f"reached/{me.slot}", "")
    keys = [f"reached/{each.slot}" for each in note.view.members]
    # On one host there is nothing to check, and a worker that is lost now need not end the job.
    deadline = time.monotonic() + 3 * _REACH_SECONDS
    has_hosts = len({each.host for each in note.view.members}) > 1
    while has_hosts and not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.01)
    if store.check(["unreached"]):
        problem = store.get("unreached").decode()
        time.sleep(0.5)  # The store may end with this process, and the others have yet to read it.
        raise CommunicationError(problem, on_all_workers=True)
