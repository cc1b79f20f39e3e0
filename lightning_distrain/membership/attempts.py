"""Gives each start of the workers keys of its own in torchrun's store, which still has those of earlier starts.

torchrun's restart count cannot name a start: each agent counts only the failures that it has seen itself. So every
worker draws a ticket, and worker 0's names the attempt. With that name it publishes how many tickets have been drawn.
A worker whose ticket is among them knows that the name was written after it came, and so not by a former worker 0.
"""

import json
import os

import torch.distributed as dist

_TICKETS, _LATEST = "distrain/tickets", "distrain/attempt"


def store_is_torchruns() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def keys_of(store: dist.Store, attempt: int = 0) -> dist.Store:
    """Return the part of the store that belongs to this attempt. A store of our own has only attempt 0."""
    return dist.PrefixStore(f"distrain/{attempt}", store)


def latest(store: dist.Store) -> tuple[int, int]:
    """Return the attempt that was published last, and the number of tickets that had been drawn by then."""
    attempt, tickets = json.loads(store.get(_LATEST)) if store.check([_LATEST]) else (0, 0)
    return attempt, tickets


class Ticket:
    def __init__(self, store: dist.Store, is_first_worker: bool, earlier: "Ticket | None" = None) -> None:
        """Draw a ticket. A worker that has had to connect again keeps the number of its ``earlier`` one."""
        self._store, self._is_first_worker = store, is_first_worker
        self._number: int = store.add(_TICKETS, 1) if earlier is None else earlier._number

    def attempt(self) -> int | None:
        """Return this worker's attempt, or None if worker 0 has not come. Worker 0 calls it until all have come."""
        if self._is_first_worker:
            self._store.set(_LATEST, json.dumps([self._number, self._store.add(_TICKETS, 0)]))
            return self._number
        attempt, tickets = latest(self._store)
        return attempt if tickets >= self._number else None
