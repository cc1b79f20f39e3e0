"""Brings a worker to its job: it founds one together with the others, or finds the running one."""

import json
import os
import time
import uuid

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.membership import attempts, private_network, process, rendezvous, routes
from lightning_distrain.membership.elastic import rendezvous_server
from lightning_distrain.membership.elastic.heartbeat import RECORD
from lightning_distrain.membership.elastic.rendezvous_server import Note
from lightning_distrain.membership.elastic.view import Member
from lightning_distrain.membership.placement import Placement
from lightning_distrain.tunnel.client import host_name

_REACH_SECONDS = 10
_ALL_PORTS = " Between hosts, every TCP port must be open. With a DISTRAIN_TOKEN, only MASTER_PORT is needed."


def arrive(placement: Placement, device: str, timeout: float) -> tuple[Member, dist.Store, Note]:
    """Return this worker, the store that it now serves, and the note of the view that it founds or has to join."""
    listener, given = routes.current().listen(placement, is_rendezvous=False), os.environ.pop(process.SUPERVISED, "")
    address, port = listener.getsockname()[:2]
    command = rendezvous_server.command_of(placement)
    name = given or uuid.uuid4().hex
    me = Member(name, placement.slot, placement.host_id, address, port, command, host_name(), device)
    os.environ.pop(rendezvous_server.COMMAND, None)
    with listener.dup() as door:
        store = rendezvous.serve(listener, timeout)
        store.set(RECORD, json.dumps({"id": me.id}))
        if placement.is_alone:
            return me, store, Note.of_founders([me], [])
        me, note = _find_job(placement, me, bool(given), timeout)
        if placement.spans_hosts:
            private_network.admit_only(door, note.addresses)
    return me, store, note


def _find_job(placement: Placement, me: Member, has_own_server: bool, timeout: float) -> tuple[Member, Note]:
    """Wait for the job. Return ``me`` with its address, and the note of the view that it founds or has to join."""
    meeting, own = rendezvous.Rendezvous(placement, timeout), None

    def attempt() -> tuple[Member, Note] | None:
        nonlocal own
        try:
            if has_own_server and placement.host_id:
                own = own or rendezvous_server.connect(routes.current().own_address, placement.port)
            if own and (note := _checked_note(own.store, placement)) and me.id not in note.view.ids:
                return me._replace(address=note.reached_at), note
            if first := meeting.reach(rendezvous_server.PATIENCE_SECONDS):
                return _found_or_join(meeting, first.store, placement, me._replace(address=first.own_address))
        except dist.DistError:
            meeting.first = own = None
        return None

    return meeting.until(attempt)


def _found_or_join(
    meeting: rendezvous.Rendezvous, store: dist.Store, placement: Placement, me: Member
) -> tuple[Member, Note] | None:
    has_begun = store.check(["founders"]) or store.check([rendezvous_server.NOTE])
    if not has_begun and (entries := meeting.sign_in(json.dumps(me), may_repeat=process.is_replacement())):
        members, first_address = [Member(*json.loads(entry)) for entry in entries], meeting.first_address()
        members = [each if each.host else each._replace(address=first_address or each.address) for each in members]
        store.compare_set("founders", "", json.dumps(members))
    note = _checked_note(store, placement)
    founders = [Member(*each) for each in json.loads(store.get("founders"))] if store.check(["founders"]) else []
    if found := next((each for each in founders if each.id == me.id), None):
        _check_reach(store, found, note := Note.of_founders(founders, meeting.addresses()))
        if attempts.store_is_torchruns() and placement.rank == 0:
            rendezvous_server.write_note(store, note)  # It leads `distrain status` here. No publisher writes there.
        return found, note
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
            routes.current().line(other.address, other.port, _REACH_SECONDS).connection.close()
        except OSError as error:
            problem = (
                f"Worker {me.slot} on {me.host_name} cannot reach worker {other.slot} on {other.host_name} at "
                f"{routes.current().describe(other.address, other.port)}: {error}."
            ) + _ALL_PORTS * (not routes.current().is_encrypted)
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
