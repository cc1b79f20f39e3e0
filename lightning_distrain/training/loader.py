"""Makes a copy of a ``DataLoader`` that yields this worker's share, at the configured batch size."""

import copy
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.training.sampler import ShardSampler


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def shards_of(loader: object) -> ShardSampler | None:
    sampler = getattr(loader, "sampler", None)
    return sampler if isinstance(sampler, ShardSampler) else None


def batch_size_of_loader(loader: object) -> int | None:
    """None unless the loader makes batches of one fixed size itself."""
    if not isinstance(loader, DataLoader):
        return None
    return loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else loader.batch_size


def is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_exact_length(loader: object) -> bool:
    """A stream's or a custom batch sampler's ``len`` may be an estimate."""
    return is_indexed(loader) and (getattr(loader, "batch_sampler", None) is None or bool(batch_size_of_loader(loader)))


def altered(loader: DataLoader[Any], **attributes: object) -> DataLoader[Any]:
    """A copy, not a new instance: a subclass's constructor may take any arguments."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def with_sampler(loader: DataLoader[Any], sampler: Any, batch_size: int | None = None) -> DataLoader[Any]:
    """For a loader without a custom batch sampler."""
    if loader.batch_sampler is None:
        return altered(loader, sampler=sampler)
    batches = copy.copy(loader.batch_sampler)
    batch_size = batch_size or batch_size_of_loader(loader)
    vars(batches).update(sampler=sampler, batch_size=batch_size)
    return altered(loader, sampler=sampler, batch_sampler=batches, batch_size=batch_size)


def resized(loader: Any, batch_size: int | None) -> Any:
    if batch_size is None:
        return loader
    if batch_size_of_loader(loader) is None:
        kind = "makes its batches in its own way" if isinstance(loader, DataLoader) else f"is a {type(loader).__name__}"
        raise ConfigurationError(
            f"batch_size_per_worker={batch_size} needs a DataLoader with a batch_size, but this loader {kind}. "
            "Leave the option out, and set the size where the batches are made.",
            on_all_workers=True,
        )
    return with_sampler(loader, loader.batch_sampler.sampler, batch_size)


def follow_members(loader: object, courier: Courier) -> None:
    """Has its sampler deal among the job's present workers."""
    if (members := courier.job.members) is None:
        return
    rank, size = (each // courier.layout.batch_sharers for each in (members.index(courier.job.worker_id), len(members)))
    if (shards := shards_of(loader)) is not None and not shards.is_whole:
        shards.rank, shards.world_size = rank, size
    for own in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if type(own) is DistributedSampler:
            resized = DistributedSampler(own.dataset, size, rank, own.shuffle, own.seed, own.drop_last)  # type: ignore[var-annotated]
            vars(own).update(vars(resized), epoch=own.epoch)


def seeded_alike(worker_init_fn: Any, courier: Courier) -> Any:
    """Lightning seeds a loader's processes by the worker's rank. Workers that share a batch need the same seeds."""
    is_lightnings = isinstance(worker_init_fn, partial) and "pl_worker_init" in repr(worker_init_fn.func)
    if not is_lightnings or courier.layout.batch_sharers == 1:
        return worker_init_fn
    return partial(worker_init_fn.func, rank=courier.place.data_rank)


def sharded(loader: Any, courier: Courier, seed: int | None = None, by_batch: bool = False, whole: bool = False) -> Any:
    """Streams, other iterables and loaders with a ``DistributedSampler`` are the user's to shard.

    ``whole``: it has the length of one process's, and tickets will say which batches are this worker's.
    """
    if not is_indexed(loader) or shards_of(loader) is not None:
        return loader
    batches = loader.batch_sampler
    if any(isinstance(each, DistributedSampler) for each in (loader.sampler, getattr(batches, "sampler", None))):
        follow_members(loader, courier)
        return loader
    proposals = courier.share("the set-up of a loader", (seed or torch.initial_seed(), length_of(loader.dataset)))
    sizes = [size for _, size in proposals]
    if len(set(sizes)) > 1:
        raise ConfigurationError(
            f"A loader's data set has different sizes on the workers ({sizes}), so it cannot be shared out. "
            "If each worker already has its own part, pass use_distributed_sampler=False.",
            on_all_workers=True,
        )

    def shards(source: Any, items_per_batch: int = 1, drop_last: bool = False) -> ShardSampler:
        rank, size = (0, 1) if whole else (courier.place.data_rank, courier.place.data_size)
        sampler = ShardSampler(source, rank, size, proposals[0][0], items_per_batch, drop_last)
        sampler.is_whole = whole
        return sampler

    if batches is None:
        return with_sampler(loader, shards(loader.sampler))
    if (batch_size := batch_size_of_loader(loader)) is not None and not by_batch:
        return with_sampler(loader, shards(batches.sampler, batch_size, batches.drop_last))
    whole_batches = shards(batches)
    return altered(loader, sampler=whole_batches, batch_sampler=whole_batches)
