"""Finds a host's place in a job that can grow. The first hosts to come found it, and the others join it."""

import json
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

_RANGE, _TICKETS = "range", "tickets"


def find_place(placement: Placement, server: dist.Store, timeout: float) -> Placement:
    """Return the placement of this host's first worker. ``server`` is this host's own rendezvous store."""
    meeting, fewest = Rendezvous(placement, timeout), placement.fewest_hosts
    own_range, is_first = f"{fewest}:{placement.most_hosts}", placement.host_id == 0
    keys, tickets = [f"host/{index}" for index in range(fewest)], dict[dist.Store, int]()
    server.set(_RANGE, own_range)
    if is_first:
        server.add(_TICKETS, 0)

    def attempt() -> Placement | None:
        if (first := meeting.reach(rendezvous_server.PATIENCE_SECONDS)) is None:
            return None
        store = first.store
        if not store.check([rendezvous_server.OWNER]):
            return None
        if (note := rendezvous_server.read_note(store)) or store.check([_RANGE]):
            _check_range(own_range, store.get(_RANGE).decode() if store.check([_RANGE]) else None)
        if note is not None and tickets.get(store, fewest) >= fewest:
            rendezvous_server.write_note(server, note._replace(reached_at=routes.current().own_address))
            return _as_joiner(placement, note)
        if store not in tickets and store.check([_TICKETS]):
            tickets[store] = ticket = 0 if is_first else store.add(_TICKETS, 1)
            store.set(f"host/{ticket}", json.dumps(placement.local_size))
            if ticket < fewest and not store.check(keys):
                log.info(f"Waiting until {fewest} hosts are there.")
        if tickets.get(store, fewest) >= fewest or not store.check(keys):
            return None
        return _as_founder(placement, tickets[store], list(map(json.loads, store.multi_get(keys))))

    def patient_attempt() -> Placement | None:
        try:
            return attempt()
        except dist.DistError:
            meeting.first = None
            return None

    def missing() -> CommunicationError:
        return CommunicationError(
            f"The job did not start within timeouts.startup={timeout:g} s. It needs {fewest} host(s), of which the "
            "one at MASTER_ADDR has NODE_RANK=0."
        )

    return meeting.until(patient_attempt, missing)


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
