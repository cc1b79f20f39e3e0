"""Notes that each worker posts about its data, so that another can check that it reads the same when it takes over.

A worker posts a checksum of the data set at set-up, and the order and the first batch's checksum as each pass starts.
"""

import zlib
from contextlib import AbstractContextManager
from typing import Any, Protocol

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import checksum, leaves, outline
from lightning_distrain.data.batch import Batch, Pass
from lightning_distrain.data.loader import batch_size_of_loader, length_of
from lightning_distrain.data.order import generator_states, load_generator_states
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.shares import Shares
from lightning_distrain.data.stream import StreamSource
from lightning_distrain.data.stream_units import Reading, copy_of, probe

_KINDS = ("outline", "start")


class _Reader(Protocol):
    name: str
    loader: Any
    comm: Communicator
    shards: ShardSampler | None
    stream: StreamSource | None

    @property
    def shares(self) -> Shares: ...

    @property
    def is_split_by_user(self) -> bool: ...

    def showing(self, share: int) -> AbstractContextManager[None]: ...


def outline_of(loader: Any) -> int:
    """Return a checksum of the data set and of the indices that the sampler chooses from."""
    sampler = _sampler_of(loader)
    ranks = [getattr(each, "rank", None) for each in _parts(loader)]
    chosen = getattr(getattr(sampler, "sampler", sampler), "indices", None)
    return outline([getattr(loader, "dataset", loader), chosen, ranks, length_of(getattr(loader, "dataset", None))])


def checksum_of(batch: Batch | None) -> int | None:
    return None if batch is None else zlib.crc32(repr(list(map(checksum, leaves(batch.data)))).encode())


def order_of(loader: Any) -> dict[str, Any]:
    """Return the state, inside the loader, that decides the order of its next pass."""
    epochs = [getattr(part, "epoch", None) for part in _parts(loader)]
    return {
        "epochs": [each if isinstance(each, int) else None for each in epochs],
        "generators": generator_states(_sampler_of(loader)),
    }


def load_order(loader: Any, order: dict[str, Any]) -> None:
    for part, epoch in zip(_parts(loader), order["epochs"], strict=False):
        if epoch is not None and callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
    load_generator_states(_sampler_of(loader), order["generators"])


def post_outline(reader: _Reader) -> None:
    job = reader.comm.job
    if job.members is not None and not job.is_detached and Shares.of_present(reader.comm).made_by is None:
        reader.comm.job.notes.post(_key(reader, "outline", reader.shares.own), outline_of(reader.loader))


def post_start(reader: _Reader, current: Pass, order: dict[str, Any], first: Batch | None) -> None:
    if reader.comm.job.is_detached:
        return
    note = {
        "number": current.number,
        "seed": current.seed,
        "is_training": current.is_training,
        "made_by": reader.shares.made_by and list(reader.shares.made_by),
        "order": order,
        "stream": None if reader.stream is None else reader.stream.decision(),
        "batch_size": batch_size_of_loader(reader.loader),
        "checksum": checksum_of(first),
    }
    reader.comm.job.notes.post(_key(reader, "start", reader.shares.own), note)


def start_of(reader: _Reader, share: int | None) -> dict[str, Any] | None:
    """Return the latest note on the start of that share's pass, or None if there is none for the current shares."""
    note, made_by = reader.comm.job.notes.read(_key(reader, "start", share)), reader.shares.made_by
    return note if note is not None and note["made_by"] == (made_by and list(made_by)) else None


def take_over_start(reader: _Reader, number: int) -> int | None:
    """Give the loader the order with which its share's last owner began this pass, and return that pass's seed."""
    note = start_of(reader, reader.shares.own) if reader.is_split_by_user else None
    if note is None or note["number"] != number:
        return None
    return begin_as(reader, note)


def saved_start(reader: _Reader, report: dict[str, Any]) -> dict[str, Any] | None:
    """Return the note on the start of this worker's share in a saved report."""
    return next((note for kind, share, note in report["notes"] if (kind, share) == ("start", reader.shares.own)), None)


def begin_as(reader: _Reader, note: dict[str, Any]) -> int:
    """Give the loader the order with which the noted pass began, and return that pass's seed."""
    load_order(reader.loader, note["order"])
    if reader.stream is not None and note["stream"] is not None:
        reader.stream.adopt(note["stream"])
    return int(note["seed"])


def longest_with_lost(reader: _Reader, longest: int) -> int:
    """Return the most batches of any share, lost ones included, given the ``longest`` of the present workers."""
    job, key = reader.comm.job, _key(reader, "length", None)
    if job.members is not None and None in reader.shares.owners(reader.comm):
        return max(
            reader.comm.all_gather_object("the agreement on a loader's length", max(longest, job.notes.read(key) or 0))
        )
    job.notes.keep(key, longest)
    return longest


def founders_outlines(reader: _Reader) -> list[int | None]:
    count = reader.comm.layout.place(reader.comm.job.founding).data_size
    return [reader.comm.job.notes.read(_key(reader, "outline", share)) for share in range(count)]


def is_known_to_differ(reader: _Reader) -> bool:
    """Return whether the loaders of the job's original workers had different data when they were set up."""
    return len(set(founders_outlines(reader)) - {None}) > 1


def is_split(reader: _Reader) -> bool:
    """Return whether the workers are known to read different data through a loader that we have not split."""
    notes = [start_of(reader, share) for share in range(reader.shares.count)]
    is_ordered = reader.stream is not None or reader.shares.made_by is not None
    if is_known_to_differ(reader) or (is_ordered and len({each["checksum"] for each in notes if each}) > 1):
        return True
    return reader.stream is not None and None in notes and differs_from_lost(reader)


def differs_from_lost(reader: _Reader) -> bool:
    """Return whether workers that were lost before they had begun a stream had other streams than this one."""
    if (shares := reader.shares).count == 1:
        return False
    if is_known_to_differ(reader):
        return True
    checksums = []
    for share in range(2):
        with reader.showing(((shares.own or 0) + share) % shares.count):
            checksums.append([unit.checksums for unit in probe(copy_of(reader.loader), Reading(0, 0))[0]])
    return checksums[0] != checksums[1]


def known_notes(reader: _Reader) -> list[list[Any]]:
    if reader.shards is not None:
        return []
    keys = [(kind, share) for kind in _KINDS for share in range(reader.shares.count)]
    notes = [[kind, share, reader.comm.job.notes.read(_key(reader, kind, share))] for kind, share in keys]
    return [each for each in notes if each[-1] is not None]


def keep_notes(reader: _Reader, notes: list[list[Any]]) -> None:
    for kind, share, note in notes:
        reader.comm.job.notes.keep(_key(reader, kind, share), note)


def _key(reader: _Reader, kind: str, share: int | None) -> str:
    return f"{reader.name}/{kind}/{share}"


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batches is None else batches


def _parts(loader: Any) -> list[Any]:
    sampler = _sampler_of(loader)
    return [sampler, getattr(sampler, "sampler", None), getattr(loader, "dataset", loader)]
