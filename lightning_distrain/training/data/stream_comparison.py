"""Finds out whether the workers have the same stream, and what a stream uses its random numbers for."""

import itertools
import sys
import uuid
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.training.data.stream_units import Reading, Unit, units_of_copy
from lightning_distrain.training.loader import batch_size_of_loader, seeded_for_rank

OWN, IN_TURN, BY_SHARDS = "own", "in_turn", "by_shards"
"""Each worker has its own stream; or all have the same one, and split it in one of two ways."""
LABEL = "the comparison of a stream's first samples"
_MOST_SAMPLES, _MOST_BYTES = 1024, 64 << 20
_PROBED_SAMPLES = 16
_SHARDS_PER_WORKER = 4
"""With so many, it matters little that some workers get one shard more."""


def decide(loader: Any, units: Iterator[Unit], read: deque[Unit], courier: Courier, by_sample: bool) -> tuple[str, str]:
    """Return how to split the stream, and a name for it. Every worker must call it.

    The units that it takes from ``units`` are left in ``read``.
    """
    read.extend(itertools.islice(units, 1))
    batching = getattr(loader, "num_workers", 0) or 1, None if by_sample else batch_size_of_loader(loader)
    own = _digest([unit.checksums[:1] for unit in read]), batching
    firsts, batchings = zip(*courier.share(LABEL, own), strict=True)
    if len(set(firsts)) > 1 or not read or not any(read[0].checksums):
        return OWN, ""
    samples, nbytes = read[0].size or 1, read[0].nbytes
    while samples < _MOST_SAMPLES and nbytes < _MOST_BYTES and (unit := next(units, None)) is not None:
        read.append(unit)
        samples, nbytes = samples + (unit.size or 1), nbytes + unit.nbytes
    # One sample over and over, as in a test of speed, does not show whether the workers have the same stream.
    samples_read = [sample for unit in read for sample in unit.checksums]
    is_constant = len(samples_read) > 1 and all(each == samples_read[0] for each in samples_read)
    own_window = _digest([unit.checksums for unit in read]), _hugging_face_hash(loader, courier), uuid.uuid4().hex
    windows, hashes, names = zip(*courier.share(LABEL, own_window), strict=True)
    if len(set(windows)) == 1:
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


def check_still_same(courier: Courier, place: str, digest: int) -> None:
    """Raise if another worker has read other samples at this place. It waits for no other worker."""
    if not courier.job.replays and courier.job.noticeboard.first_note(f"stream/{place}", str(digest)) != str(digest):
        raise ConfigurationError(
            "A stream began with the same samples on all workers, so each has kept only its turns, but now the streams "
            "differ. If each worker has its own part, pass use_distributed_sampler=False. If the stream shuffles or "
            "augments with a generator of its own, give that one seed on all workers."
        )


def is_only_augmented(loader: Any, reading: Reading) -> tuple[bool, list[int] | None]:
    """Return whether the stream's random numbers leave its choice of samples alone, and its first sample's checksums.

    They do if some part of the samples, such as a label, varies among them but is the same under another seed.
    """
    runs = []
    for seed in (reading.seed, reading.seed + 1):
        samples = (each for unit in units_of_copy(loader, reading._replace(seed=seed)) or () for each in unit.checksums)
        runs.append(list(itertools.islice(samples, _PROBED_SAMPLES)))
    columns = zip(*(zip(*run, strict=False) for run in runs), strict=False)
    is_fixed = any(first == second and len(set(first)) > 1 for first, second in columns)
    # `seed_everything(workers=True)` asks for other numbers on each worker.
    start = getattr(loader, "worker_init_fn", None)
    is_asked_for = bool(getattr(loader, "num_workers", 0)) and seeded_for_rank(start, 0) is not start
    return is_fixed or is_asked_for, next(iter(runs[0]), None)


def shards_for(dataset: Any, rank: int, workers: int) -> Any:
    """Return a worker's shards of a Hugging Face ``IterableDataset``."""
    from datasets.distributed import split_dataset_by_node

    is_uneven = dataset.num_shards % workers and dataset.num_shards > workers
    part = dataset.shard(workers, rank) if is_uneven else split_dataset_by_node(dataset, rank, workers)
    part.set_epoch(dataset.epoch)
    return part


def _hugging_face_hash(loader: Any, courier: Courier) -> str | None:
    """Return the hash of a Hugging Face stream's definition, if it has enough shards to be split by them."""
    datasets, dataset = sys.modules.get("datasets"), getattr(loader, "dataset", None)
    if datasets is None or not isinstance(dataset, getattr(datasets, "IterableDataset", ())):
        return None
    workers, shards = courier.place.data_size, getattr(dataset, "num_shards", 1)
    if shards % workers and shards < _SHARDS_PER_WORKER * workers:
        return None
    try:
        return str(datasets.fingerprint.Hasher.hash(dataset))
    except Exception:
        return None  # It holds something that cannot be pickled, so it is split in turns.


def _digest(checksums: object) -> int:
    return zlib.crc32(repr(checksums).encode())
