"""Finds a host's place in a job that can grow. The first hosts to come found it, and the others join it."""

import json
import time
from dataclasses import replace

import torch.distributed as dist

from lightning_distrain.config.recovery import MAX_WORKERS_WITH_RECOVERY
from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.membership import routes
from lightning_distrain.membership.elastic import admission, rendezvous_server
from lightning_distrain.membership.elastic.rendezvous_server import Note
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.rendezvous import Rendezvous
from lightning_distrain.tunnel.client import host_name

_RANGE, _TICKETS, _FOUNDERS = "range", "tickets", "founding hosts"
_ALIVE_SECONDS = 3.0
"""How long a waiting host may be silent. A running job also takes this long to find a host that has started again."""


def find_place(placement: Placement, server: dist.Store, timeout: float) -> Placement:
    """Return the placement of this host's first worker. ``server`` is this host's own rendezvous store."""
    meeting = Rendezvous(placement, timeout)
    missing = CommunicationError(
        f"The job did not start within timeouts.startup={timeout:g} s. It needs {placement.fewest_hosts} host(s), of "
        "which the one at MASTER_ADDR has NODE_RANK=0."
    )
    return meeting.until(_Arrival(placement, server, meeting).attempt, lambda: missing)


class _Arrival:
    """Each host that comes before the start takes a ticket, and the first host chooses among those that still wait."""

    def __init__(self, placement: Placement, server: dist.Store, meeting: Rendezvous) -> None:
        self._placement, self._server, self._meeting = placement, server, meeting
        self._range, self._is_first = f"{placement.fewest_hosts}:{placement.most_hosts}", placement.host_id == 0
        self._tickets: dict[dist.Store, int] = {}
        self._signs: dict[int, tuple[int, float]] = {}
        """On the first host, each ticket's count of signs of life, and when it last grew."""
        self._started = time.monotonic()
        server.set(_RANGE, self._range)
        if self._is_first:
            server.add(_TICKETS, 0)

    def attempt(self) -> Placement | None:
        try:
            first = self._meeting.reach(rendezvous_server.PATIENCE_SECONDS)
            return self._ask(first.store) if first and first.store.check([rendezvous_server.OWNER]) else None
        except dist.DistError:
            self._meeting.first = None
            return None

    def _ask(self, store: dist.Store) -> Placement | None:
        if (note := rendezvous_server.read_note(store)) or store.check([_RANGE]):
            _check_range(self._range, store.get(_RANGE).decode() if store.check([_RANGE]) else None)
        if note is not None:
            rendezvous_server.write_note(self._server, note._replace(reached_at=routes.current().own_address))
            log.info(f"The job is running, so {host_name()} sets itself up to join it.")
            return _as_joiner(self._placement, note)
        if store not in self._tickets:
            if not store.check([_TICKETS]):
                return None
            self._tickets[store] = 0 if self._is_first else store.add(_TICKETS, 1)
            store.set(f"host/{self._tickets[store]}", str(self._placement.local_size))
            log.info(f"The job starts when {self._placement.fewest_hosts} host(s) are there.")
        store.add(f"alive/{(ticket := self._tickets[store])}", 1)
        if self._is_first:
            self._choose_founders(store)
        if not store.check([_FOUNDERS]) or ticket not in (founders := json.loads(store.get(_FOUNDERS))):
            return None
        sizes = store.multi_get([f"host/{each}" for each in founders])
        return _as_founder(self._placement, founders.index(ticket), list(map(int, sizes)))

    def _choose_founders(self, store: dist.Store) -> None:
        now, fewest = time.monotonic(), self._placement.fewest_hosts
        for ticket in range(store.add(_TICKETS, 0) + 1):
            if (count := store.add(f"alive/{ticket}", 0)) > self._signs.get(ticket, (0, 0.0))[0]:
                self._signs[ticket] = count, now
        waiting = sorted(ticket for ticket, (_, seen) in self._signs.items() if now - seen < _ALIVE_SECONDS)
        if len(waiting) >= fewest and (fewest > 1 or now - self._started > _ALIVE_SECONDS):
            store.set(_FOUNDERS, json.dumps(waiting[:fewest]))


def with_free_slot(placement: Placement, note: Note, taken: set[int]) -> Placement:
    """Return the placement of a worker that is about to join: in a lost founder's slot, or else in a further one."""
    vacant = [slot for slot in admission.vacancies(note.view, note.size) if slot not in taken]
    if vacant:
        return replace(placement, rank=placement.rank if placement.rank in vacant else vacant[0], further_slot=0)
    return replace(placement, rank=note.size - 1, further_slot=admission.new_number())


def _check_range(own: str, theirs: str | None) -> None:
    if own != theirs:
        problem = f"has NNODES={theirs}" if theirs else "has a fixed number of hosts"
        raise ConfigurationError(f"This host has NNODES={own}, but the job at MASTER_ADDR {problem}.")


def _as_founder(placement: Placement, index: int, sizes: list[int]) -> Placement:
    if sum(sizes) > MAX_WORKERS_WITH_RECOVERY:
        raise ConfigurationError(f"NNODES=MIN:MAX is for up to {MAX_WORKERS_WITH_RECOVERY} workers, not {sum(sizes)}.")
    own = {"rank": sum(sizes[:index]), "world_size": sum(sizes), "node_rank": index, "num_hosts": len(sizes)}
    return replace(placement, joined_as=0, **own)  # type: ignore[arg-type]


def _as_joiner(placement: Placement, note: Note) -> Placement:
    hosts = placement.fewest_hosts
    return replace(
        placement, world_size=note.size, node_rank=hosts - 1, num_hosts=hosts, joined_as=admission.new_number()
    )
