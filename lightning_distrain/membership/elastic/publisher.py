"""Publishes the job's state to the hosts' rendezvous servers, and reunites the halves of a divided job."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership import routes
from lightning_distrain.membership.elastic import rendezvous_server
from lightning_distrain.membership.elastic.rendezvous_server import Note
from lightning_distrain.membership.elastic.view import Member

_REPEAT_SECONDS = 0.5
_LAST_DELIVERY_SECONDS = 4.0
"""A delivery takes about ten round trips. One that ends while Python exits would abort the process."""


class Publisher:
    """Sends each note to this host's rendezvous server. Worker 0 also sends it to the first host and absent ones."""

    def __init__(self, me: Member, port: int, has_own_server: bool, progress: Callable[[], float]) -> None:
        self._me, self._port, self._has_own_server, self._progress = me, port, has_own_server, progress
        self._note: Note | None = None
        self._senders: dict[str, tuple[threading.Thread, threading.Event]] = {}
        self._winners: dict[str, Note] = {}
        """For each division, the half that was further on when the two met again."""
        self._is_over, self._lock = False, threading.Lock()

    def announce(self, note: Note) -> None:
        self._note = note
        for due in self._start_senders(note):
            due.set()

    def stop(self) -> None:
        self._is_over = True
        senders, deadline = list(self._senders.values()), time.monotonic() + _LAST_DELIVERY_SECONDS
        for _, due in senders:
            due.set()
        for thread, _ in senders:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _start_senders(self, note: Note) -> list[threading.Event]:
        with self._lock:
            for address in (addresses := self._addresses(note)) - self._senders.keys():
                due = threading.Event()
                thread = threading.Thread(target=self._run, args=(address, due), name="distrain-publisher", daemon=True)
                thread.start()
                self._senders[address] = thread, due
            return [self._senders[address][1] for address in addresses]

    def _addresses(self, note: Note) -> set[str]:
        present = {str(member.host) for member in note.view.members} - {"0"}
        others = {address for host, address in note.servers.items() if host not in present}
        # A host that is started again has a new gateway, which the old ones find at the old address.
        linked = {address for address, host in routes.current().hosts().items() if host["port"] and host["is_linked"]}
        others |= linked - {member.address for member in note.view.members}
        publishes_to_others = note.view.members[0] == self._me and note.view.has_quorum
        return ({self._me.address} if self._has_own_server else set()) | (others if publishes_to_others else set())

    def _run(self, address: str, due: threading.Event) -> None:
        posted = None
        while True:
            due.wait(_REPEAT_SECONDS)
            due.clear()
            with self._lock:
                is_last, note = self._is_over, self._note
                assert note is not None
                if address not in self._addresses(note):
                    del self._senders[address]
                    return
            is_absent = all(member.address != address for member in note.view.members)
            has_vacancy = (len(note.view.members) < note.size or is_absent) and not is_last
            if address == self._me.address and not is_last:
                self._start_senders(note)
            if note is not posted or has_vacancy:
                with suppress(RuntimeError, ConfigurationError):
                    self._deliver(note._replace(progress=self._progress(), reached_at=address))
                posted = note
            if is_last:
                return

    def _deliver(self, note: Note) -> None:
        if (connection := rendezvous_server.connect(note.reached_at, self._port)) is None:
            return
        if (
            not connection.store.check([rendezvous_server.OWNER])
            or connection.store.get(rendezvous_server.OWNER).decode() not in note.commands
        ):
            return
        theirs = None if note.reached_at == self._me.address else rendezvous_server.read_note(connection.store)
        if theirs is None or not _may_be_training(theirs, apart_from=note):
            rendezvous_server.write_note(connection.store, note)
        elif note.is_ending:
            return
        elif (division := note.view.division_from(theirs.view)) is None:
            # A note of the second half would end workers that may be about to find themselves in the first.
            if not any(each.is_second for each in note.view.divisions):
                rendezvous_server.write_note(connection.store, note)
        elif not division.is_second:  # Only one half decides, or each might find the other to be further on.
            self._reunite(division.parent, note, theirs)

    def _reunite(self, division: str, ours: Note, theirs: Note) -> None:
        """Have the supervisors of the half that is behind restart their workers, to join the other half."""
        winner = self._winners.setdefault(division, theirs if theirs.progress > ours.progress else ours)
        loser = theirs if winner.view.division_from(theirs.view) else ours
        for address in {member.address for member in loser.view.members}:
            if (connection := rendezvous_server.connect(address, self._port)) is not None:
                rendezvous_server.write_note(
                    connection.store, winner._replace(reached_at=address), rendezvous_server.VERDICT
                )


def _may_be_training(note: Note, apart_from: Note) -> bool:
    """Return whether workers on the host that holds ``note`` may be training without those of ``apart_from``."""
    here = [each.id for each in note.view.members if each.address == note.reached_at]
    return note.view.has_quorum and not note.is_ending and bool(here) and set(here).isdisjoint(apart_from.view.ids)
