"""Refuses to share out an indexed data set that is not the same on all workers."""

import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import checksum, leaves, outline, spaced
from lightning_distrain.data.indexed import SeedingIndex
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import PrivateGenerators

_LABEL = "the comparison of a data set"
_COMPARED_SAMPLES = 16
_ROUNDING = 1e-3
_REMEDY = (
    "If it is split, shuffled or generated at random, call seed_everything before that, with one seed on all workers. "
    "If each worker is meant to have its own data, pass use_distributed_sampler=False and use no DistributedSampler."
)


def check_same_data(loader: DataLoader[Any], comm: Communicator) -> None:
    """Raise if an index means different samples on the workers. Every worker must call it.

    Samples are loaded only if the data sets' attributes differ, which they may for a harmless reason such as a path.
    """
    if comm.world_size == 1:
        return
    subsets, outlines = zip(
        *comm.all_gather_object(_LABEL, (list(_subsets(loader.dataset)), outline(loader.dataset))), strict=True
    )
    if (rank := _first_other(subsets)) is not None:
        _refuse(f"worker {rank} has another subset of it than worker 0")
    if _first_other(outlines) is None:
        return
    by_worker = comm.all_gather_object(_LABEL, _describe_samples(loader))
    for rank, theirs in enumerate(by_worker):
        pairs = list(zip(by_worker[0], theirs, strict=False))
        # A few may differ by chance, through an augmentation with a generator of its own that is rarely applied.
        if pairs and 4 * (count := sum(_differ(*pair) for pair in pairs)) >= len(pairs):
            _refuse(f"{count} of {len(pairs)} samples that were compared differ between workers 0 and {rank}")


def _refuse(cause: str) -> None:
    raise ConfigurationError(
        f"A loader's data set is not the same on all workers, so it cannot be shared out: {cause}. {_REMEDY}",
        on_all_workers=True,
    )


def _first_other(values: tuple[Any, ...]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _subsets(dataset: Any) -> Iterator[int]:
    if isinstance(dataset, Subset):
        yield zlib.crc32(np.asarray(dataset.indices).tobytes())
        yield from _subsets(dataset.dataset)
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        yield from _subsets(part)


def _describe_samples(loader: DataLoader[Any]) -> list[list[Any]]:
    """Return a fingerprint of each leaf of some samples, or None for a leaf that differs between two loads."""
    try:
        indices = list(spaced(len(loader.dataset), _COMPARED_SAMPLES))  # type: ignore[arg-type]
        # Use a loader process if the user's loader does: the data set may open files that must not be forked.
        probe = DataLoader(
            loader.dataset,
            batch_size=None,
            sampler=[SeedingIndex(index, index) for index in indices * 2]
            if loader.num_workers
            else _seeding(indices * 2),
            num_workers=min(1, loader.num_workers),
            collate_fn=_describe_sample,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        with PrivateGenerators().seeded(0):
            loaded = list(probe)
    except Exception:
        return []  # Its keys are not numbers, or it is not ready. A broken data set raises again in training.
    first, second = loaded[: len(indices)], loaded[len(indices) :]
    pairs = (enumerate(zip(one, other, strict=False)) for one, other in zip(first, second, strict=True))
    unstable = {place for sample in pairs for place, (one, other) in sample if one != other}
    return [[None if place in unstable else leaf for place, leaf in enumerate(sample)] for sample in first]


def _seeding(indices: list[int]) -> Iterator[int]:
    for index in indices:
        random_state.seed_all(index)
        yield index


def _describe_sample(sample: object) -> list[Any]:
    return list(map(_describe, leaves(sample)))


def _describe(leaf: object) -> Any:
    """Return a checksum, or for floats a weighted sum and a norm, to allow for rounding. A path counts as its name."""
    if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
        leaf = leaf.detach().double().cpu().numpy()
    if isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
        values = np.nan_to_num(np.asarray(leaf, dtype=np.float64), posinf=0, neginf=0).ravel()
        return [float(values @ np.sin(np.arange(1, len(values) + 1))), float(np.linalg.norm(values))]
    is_path = isinstance(leaf, PurePath) or (isinstance(leaf, str) and PurePath(leaf).is_absolute())
    return checksum(PurePath(str(leaf)).name if is_path else leaf)


def _differ(first: list[Any], second: list[Any]) -> bool:
    def leaves_differ(one: Any, other: Any) -> bool:
        if isinstance(one, list) and isinstance(other, list):
            return bool(abs(one[0] - other[0]) > _ROUNDING * max(one[1], other[1]))
        return one is not None and other is not None and bool(one != other)

    return any(map(leaves_differ, first, second))
