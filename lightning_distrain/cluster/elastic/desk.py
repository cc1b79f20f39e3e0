"""Where a worker learns whether it starts a job with the others, or joins one that is running.

A desk is a store on ``MASTER_PORT``. Our launcher keeps one on each host, and the running job leaves a note on them,
so that a host that is started again finds the job even if the first host is gone.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_distrain.cluster import rendezvous
from lightning_distrain.cluster.elastic.roster import Member, View
from lightning_distrain.cluster.membership import LOOPBACK, Placement
from lightning_distrain.errors import CommunicationError, ConfigurationError

_NOTE = "note"
_PATIENCE = timedelta(seconds=2)
_REPEAT_SECONDS = 0.5


class Note(NamedTuple):
    view: View
    lost: list[str]
    """The ids of the latest workers that the job has gone on without."""
    is_ending: bool
    size: int
    desks: dict[str, str]
    """Each host's address, by node rank."""
    reached_at: str
    """The address of the desk that this copy is on."""


class _Visit(NamedTuple):
    store: dist.Store
    own_address: str
    address: str


def read_note(desk: dist.Store) -> Note | None:
    if not desk.check([_NOTE]):
        return None
    protocol, view, *rest = json.loads(desk.get(_NOTE))
    if protocol != rendezvous.PROTOCOL:
        raise ConfigurationError(rendezvous.OTHER_RELEASE)
    return Note(View.from_json(view), *rest)


def note_at(address: str, port: int) -> Note | None:
    with suppress(dist.DistError):
        if visit := _visit(address, port):
            return read_note(visit.store)
    return None


def arrive(placement: Placement, me: Member, has_own_desk: bool, replaces: bool, timeout: float) -> tuple[Member, Note]:
    """``me`` with its address, and the view that it is a founder of or has to join."""
    deadline, first, own = time.monotonic() + timeout, None, None
    while time.monotonic() < deadline:
        try:
            if has_own_desk and placement.node_rank:
                own = own or _visit(LOOPBACK, placement.port)
            if own and (note := _checked_note(own.store, placement)) and me.id not in note.view.ids:
                return me._replace(address=note.reached_at), note
            if first is None and (first := _visit(placement.address, placement.port)):
                me = me._replace(address=first.own_address)
                _register(first, placement, me, replaces)
            if first and (found := _outcome(first.store, placement, me)):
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


class Herald:
    """Leaves each new note on this host's desk. Worker 0 also takes it to the first host and those that are away."""

    def __init__(self, me: Member, port: int, has_own_desk: bool) -> None:
        self._me, self._port, self._has_own_desk = me, port, has_own_desk
        self._note: Note | None = None
        self._errands: dict[str, tuple[threading.Thread, threading.Event]] = {}
        self._is_over = False

    def announce(self, note: Note) -> None:
        self._note = note
        for address in self._addresses(note):
            if address not in self._errands:
                due = threading.Event()
                thread = threading.Thread(target=self._run, args=(address, due), name="distrain-herald", daemon=True)
                self._errands[address] = thread, due
                thread.start()
            self._errands[address][1].set()

    def stop(self) -> None:
        self._is_over = True
        for thread, due in self._errands.values():
            due.set()
            thread.join(_REPEAT_SECONDS)

    def _addresses(self, note: Note) -> set[str]:
        present = {str(member.host) for member in note.view.members} - {"0"}
        others = {address for host, address in note.desks.items() if host not in present}
        is_herald = note.view.members[0] == self._me and note.view.has_quorum
        return ({self._me.address} if self._has_own_desk else set()) | (others if is_herald else set())

    def _run(self, address: str, due: threading.Event) -> None:
        posted = None
        while True:
            due.wait(_REPEAT_SECONDS)
            due.clear()
            is_last, note = self._is_over, self._note
            assert note is not None
            has_vacancy = len(note.view.members) < note.size and not is_last
            if (note is not posted or has_vacancy) and address in self._addresses(note):
                with suppress(dist.DistError):
                    if visit := _visit(address, self._port):
                        visit.store.set(
                            _NOTE, json.dumps([rendezvous.PROTOCOL, note.view.to_json(), *note[1:-1], address])
                        )
                posted = note
            if is_last:
                return


def _visit(address: str, port: int) -> _Visit | None:
    """The store's own client would log each failed attempt."""
    try:
        with socket.create_connection((address, port), timeout=1) as probe:
            own, theirs = probe.getsockname()[0], probe.getpeername()[0]
    except OSError:
        return None
    store = dist.TCPStore(theirs, port, timeout=_PATIENCE, wait_for_workers=False)
    return _Visit(rendezvous.of_this_attempt(store), own, theirs)


def _register(first: _Visit, placement: Placement, me: Member, replaces: bool) -> None:
    store = first.store
    if store.check(["founders"]) or store.check([_NOTE]):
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
        return found, founding_note(founders)
    if note is None:
        return None
    return me if placement.node_rank else me._replace(address=note.reached_at), note


def founding_note(founders: list[Member]) -> Note:
    desks = {str(member.host): member.address for member in founders}
    return Note(View(0, tuple(founders), len(founders)), [], False, len(founders), desks, "")


def _checked_note(desk: dist.Store, placement: Placement) -> Note | None:
    if (note := read_note(desk)) and note.size != placement.world_size:
        raise ConfigurationError(
            f"A job of {note.size} workers is running at port {placement.port}, but this worker is one of "
            f"{placement.world_size}. To join it, use the command that started it."
        )
    return note
