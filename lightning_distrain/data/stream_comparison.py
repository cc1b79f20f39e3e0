"""Finds out whether the workers have the same stream, and what a stream uses its random numbers for."""

import itertools
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data import hugging_face
from lightning_distrain.data.loader import batch_size_of_loader, seeded_for_rank
from lightning_distrain.data.stream_units import Reading, Unit, copy_of, probe
from lightning_distrain.errors import ConfigurationError

OWN, IN_TURN, BY_SHARDS = "own", "in_turn", "by_shards"
"""Each worker has its own stream; or all have the same one, and split it in one of two ways."""
LABEL = "the comparison of a stream's first samples"
_MOST_SAMPLES, _MOST_BYTES = 1024, 64 << 20
_PROBED_SAMPLES = 16


def start_alike(first: list[Unit], comm: Communicator) -> bool:
    """Return whether all workers' streams have the same first sample. Every worker must call it."""
    own = _digest(first[0].checksums[0]) if first and any(first[0].checksums) else None
    firsts = comm.all_gather_object(LABEL, own)
    return len(set(firsts)) == 1 and None not in firsts


def read_start(read: list[Unit], units: Iterator[Unit]) -> list[Unit]:
    """Return ``read``, extended from ``units`` until it has enough samples or bytes for the comparison."""
    read = list(read)
    samples, nbytes = sum(unit.size or 1 for unit in read), sum(unit.nbytes for unit in read)
    while samples < _MOST_SAMPLES and nbytes < _MOST_BYTES and (unit := next(units, None)) is not None:
        read.append(unit)
        samples, nbytes = samples + (unit.size or 1), nbytes + unit.nbytes
    return read


def decide(loader: Any, start: list[Unit], comm: Communicator, by_sample: bool, shares: int) -> tuple[str, str]:
    """Return how to split a stream that starts alike on all workers, and a name for it. Every worker must call it."""
    batching = getattr(loader, "num_workers", 0) or 1, None if by_sample else batch_size_of_loader(loader)
    samples = [sample for unit in start for sample in unit.checksums]
    # One sample over and over, as in a test of speed, does not show whether the workers have the same stream.
    is_constant = len(samples) > 1 and all(each == samples[0] for each in samples)
    own = _digest(samples), batching, hugging_face.hash_if_shardable(loader, shares), uuid.uuid4().hex
    windows, batchings, hashes, names = zip(*comm.all_gather_object(LABEL, own), strict=True)
    if len(set(windows)) == 1 and len(set(batchings)) == 1:
        if is_constant:
            return OWN, ""
        return BY_SHARDS if None not in hashes and len(set(hashes)) == 1 else IN_TURN, names[0]
    if len(set(batchings)) > 1:
        raise ConfigurationError(
            "A stream starts with the same sample on all workers, but cannot be compared any further, because their "
            f"loaders differ in num_workers or batch_size ({list(batchings)}). Make those equal, or give each worker "
            "its own part and pass use_distributed_sampler=False.",
            on_all_workers=True,
        )
    return OWN, ""


def check_still_same(comm: Communicator, place: str, digest: int) -> None:
    """Raise if another worker has read other samples at this place. It waits for no other worker."""
    if not comm.job.is_detached and comm.job.store.first_note(f"stream/{place}", str(digest)) != str(digest):
        raise ConfigurationError(
            "A stream began with the same samples on all workers, so each has kept only its turns, but now the streams "
            "differ. If each worker has its own part, pass use_distributed_sampler=False. If the stream shuffles or "
            "augments with a generator of its own, give that one seed on all workers."
        )


def is_only_augmented(loader: Any, reading: Reading) -> tuple[bool, list[int] | None]:
    """Return whether the stream's random numbers only augment its samples, and its first sample's checksums.

    They do if some part of the samples, such as a label, varies among them but is the same under another seed.
    """
    runs = []
    for seed in (reading.seed, reading.seed + 1):
        units = itertools.chain(*probe(copy_of(loader), reading._replace(seed=seed)))
        samples = (each for unit in units for each in unit.checksums)
        runs.append(list(itertools.islice(samples, _PROBED_SAMPLES)))
    columns = zip(*(zip(*run, strict=False) for run in runs), strict=False)
    is_fixed = any(first == second and len(set(first)) > 1 for first, second in columns)
    # `seed_everything(workers=True)` asks for other numbers on each worker.
    start = getattr(loader, "worker_init_fn", None)
    is_asked_for = bool(getattr(loader, "num_workers", 0)) and seeded_for_rank(start, 0) is not start
    return is_fixed or is_asked_for, next(iter(runs[0]), None)


def _digest(checksums: object) -> int:
    return zlib.crc32(repr(checksums).encode())
