"""Splits a Hugging Face ``IterableDataset`` by its shards, where that gives the same samples as reading all of it."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import outline
from lightning_distrain.errors import ConfigurationError

_SHARDS_PER_WORKER = 4
"""With this many shards each, it matters little that some workers get one more."""
_SMALLEST_AUTOMATIC_SEED = 2**64


def hash_if_shardable(loader: Any, workers: int) -> str | None:
    """Return the hash of a Hugging Face stream's definition, or None for other data or if it cannot be sharded."""
    if (dataset := _stream_of(loader)) is None:
        return None
    is_too_uneven = dataset.num_shards % workers and dataset.num_shards < _SHARDS_PER_WORKER * workers
    if is_too_uneven or any(map(_depends_on_position, _steps(dataset))):
        return None
    try:
        # The data set itself also holds caches, which differ between processes.
        return str(sys.modules["datasets"].fingerprint.Hasher.hash((dataset._ex_iterable, dataset._distributed)))
    except Exception:
        return None  # It holds something that cannot be pickled.


def shards_for(dataset: Any, rank: int, workers: int) -> Any:
    """Return a stream of one worker's shards."""
    from datasets.distributed import split_dataset_by_node

    is_uneven = dataset.num_shards % workers and dataset.num_shards > workers
    part = dataset.shard(workers, rank) if is_uneven else split_dataset_by_node(dataset, rank, workers)
    part.set_epoch(dataset.epoch)
    return part


def check_seeded(loader: Any, comm: Communicator) -> None:
    """Raise if the streams differ only by a shuffle without a seed, so that all would train on everything.

    Every worker must call it.
    """
    own = None
    if (dataset := _stream_of(loader)) is not None and not dataset._distributed:
        steps = list(_steps(dataset))
        generators = [each for step in steps for each in vars(step).values() if isinstance(each, np.random.Generator)]
        seeds = [getattr(each.bit_generator.seed_seq, "entropy", 0) for each in generators]
        if any(isinstance(seed, int) and seed >= _SMALLEST_AUTOMATIC_SEED for seed in seeds):
            sources = [value for step in steps for value in getattr(step, "kwargs", {}).values()]
            shards = sorted(
                outline(each) for value in sources for each in (value if isinstance(value, list) else [value])
            )
            own = zlib.crc32(repr(shards).encode())
    if (
        len(answers := set(comm.all_gather_object("the comparison of a stream's shards", own))) == 1
        and None not in answers
    ):
        raise ConfigurationError(
            "A Hugging Face stream is shuffled without a seed, so each worker would train on all of it in an order of "
            "its own. Pass one seed on all workers, as in shuffle(seed=0). If each worker has its own part, pass "
            "use_distributed_sampler=False.",
            on_all_workers=True,
        )


def _stream_of(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    return dataset if isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())) else None


def _steps(step: Any) -> Iterator[Any]:
    """Yield the iterables that make up the stream, from its last transformation down to its sources."""
    for value in vars(step).values():
        for each in value if isinstance(value, list) else [value]:
            if type(each).__name__.endswith("Iterable") and type(each).__module__.startswith("datasets."):
                yield each
                yield from _steps(each)


def _depends_on_position(step: Any) -> bool:
    """Return whether the step takes, skips, interleaves or numbers samples, which sharding would change."""
    name = type(step).__name__
    return name.startswith(("Take", "Skip", "Step")) or "Cycling" in name or bool(vars(step).get("with_indices"))
