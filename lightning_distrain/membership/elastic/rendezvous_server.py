"""The store on ``MASTER_PORT``, where a worker learns whether it starts a job or joins one that is running.

Our supervisor runs such a server on each host, and the running job leaves a note on them, so that a restarted host
finds the job even if the first host is gone.
"""

import json
import os
import socket
import sys
import zlib
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from lightning_distrain.config import MAX_WORKERS
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership import attempts, rendezvous, routes
from lightning_distrain.membership.elastic.view import Member, View
from lightning_distrain.membership.placement import Placement

NOTE, VERDICT, OWNER = "note", "verdict", "owner"
JOB_ID, COMMAND = "DISTRAIN_JOB_ID", "DISTRAIN_COMMAND"
PATIENCE_SECONDS = 2.0


class Note(NamedTuple):
    view: View
    is_ending: bool
    size: int
    servers: dict[str, str]
    """Each host's address, by node rank."""
    commands: list[str]
    """The checksums of all hosts that have been in the job. A server with any other belongs to another job."""
    addresses: list[str]
    """The founders' IP addresses. Without a token, no other may connect."""
    progress: float = 0.0
    reached_at: str = ""
    """The address of the rendezvous server that holds this copy."""

    @classmethod
    def of_founders(cls, founders: list[Member], addresses: list[str]) -> "Note":
        servers = {str(member.host): member.address for member in founders}
        view = View(0, tuple(founders), len(founders))
        return cls(view, False, len(founders), servers, [], addresses).following(view, is_ending=False)

    def following(self, view: View, is_ending: bool) -> "Note":
        servers = self.servers | {
            str(member.host): member.address for member in view.members if 0 < member.host < MAX_WORKERS
        }
        commands = sorted({*self.commands, *(member.command for member in view.members)})
        return self._replace(view=view, is_ending=is_ending, servers=servers, commands=commands)


def command_of(placement: Placement) -> str:
    """Return a checksum that is the same when a host is started again with the same command, or the same job id."""
    arguments = [os.path.basename(each) for each in sys.argv]
    place = () if routes.current().is_encrypted else (placement.address, placement.node_rank)
    facts = os.environ.get(JOB_ID) or (*place, arguments)
    return os.environ.get(COMMAND) or f"{zlib.crc32(repr(facts).encode()):08x}"


def serve(listener: socket.socket, placement: Placement, timeout: float) -> dist.Store:
    """Run a rendezvous server on this socket, for as long as the returned object is kept."""
    store = attempts.keys_of(rendezvous.serve(listener, timeout))
    store.set(OWNER, command_of(placement))
    return store


def connect(address: str, port: int) -> rendezvous.Connection | None:
    """Connect to a rendezvous server, or return None if nothing listens there."""
    with suppress(OSError):
        return rendezvous.connect(address, port, PATIENCE_SECONDS, may_be_torchruns=False)
    return None


def read_note(server: dist.Store, key: str = NOTE) -> Note | None:
    if not server.check([key]):
        return None
    protocol, view, *rest = json.loads(server.get(key))
    if protocol != rendezvous.PROTOCOL:
        raise ConfigurationError(rendezvous.OTHER_RELEASE)
    return Note(View.from_json(view), *rest)


def write_note(server: dist.Store, note: Note, key: str = NOTE) -> None:
    server.set(key, json.dumps([rendezvous.PROTOCOL, note.view.to_json(), *note[1:]]))


def note_at(address: str, port: int) -> Note | None:
    with suppress(dist.DistError):
        if found := connect(address, port):
            return read_note(found.store)
    return None
