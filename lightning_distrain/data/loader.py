"""Makes a copy of a ``DataLoader`` that yields this worker's share, at the configured batch size."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data.loader_workers import OutlastingStart
from lightning_distrain.data.order import shared_order_for
from lightning_distrain.data.sampler import ShardSampler
from lightning_distrain.data.shares import Shares
from lightning_distrain.errors import ConfigurationError


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def shards_of(loader: object) -> ShardSampler | None:
    sampler = getattr(loader, "sampler", None)
    return sampler if isinstance(sampler, ShardSampler) else None


def batch_size_of_loader(loader: object) -> int | None:
    """Return the loader's batch size, or None unless it makes batches of one fixed size itself."""
    if not isinstance(loader, DataLoader):
        return None
    return loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else loader.batch_size


def is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_exact_length(loader: object) -> bool:
    """Return whether the loader's ``len`` is exact. A stream's or a custom batch sampler's may be an estimate."""
    return is_indexed(loader) and (getattr(loader, "batch_sampler", None) is None or bool(batch_size_of_loader(loader)))


def altered(loader: DataLoader[Any], **attributes: object) -> DataLoader[Any]:
    """Return a copy with these attributes. The constructor is not called, as a subclass's may take any arguments."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    if is_stateful(twin) and "_initial_iter_for_state_dict" in vars(twin):
        twin._initial_iter_for_state_dict = False  # torchdata would look for that iterator.
    return twin


@contextmanager
def swapped(loader: object, **attributes: object) -> Iterator[None]:
    """Give the loader other attributes while it makes its iterator, which keeps them."""
    earlier = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(earlier)


def is_stateful(loader: object) -> bool:
    return all(hasattr(loader, method) for method in ("state_dict", "load_state_dict"))


def with_sampler(loader: DataLoader[Any], sampler: Any, batch_size: int | None = None) -> DataLoader[Any]:
    """Return a copy of the loader with another sampler. The loader must not have a custom batch sampler."""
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


def deal_among(sampler: DistributedSampler[Any], share: int, count: int) -> None:
    """Make a ``DistributedSampler`` yield share ``share`` of ``count``, whatever ranks it was made with."""
    resized = DistributedSampler(sampler.dataset, count, share, sampler.shuffle, sampler.seed, sampler.drop_last)  # type: ignore[var-annotated]
    vars(sampler).update(vars(resized), epoch=sampler.epoch)


def with_shards(loader: DataLoader[Any], shards: ShardSampler) -> DataLoader[Any]:
    """Return a copy of a loader that has a ``ShardSampler``, with another one."""
    if loader.batch_sampler is None or batch_size_of_loader(loader) is not None:
        return with_sampler(loader, shards)
    return altered(loader, sampler=shards, batch_sampler=shards)


def seeded_for_rank(worker_init_fn: Any, rank: int) -> Any:
    """Return Lightning's ``worker_init_fn`` for another rank. Any other function stays as it is."""
    if isinstance(worker_init_fn, OutlastingStart):
        inner = seeded_for_rank(worker_init_fn.own, rank)
        return worker_init_fn if inner is worker_init_fn.own else OutlastingStart(inner)
    is_lightnings = isinstance(worker_init_fn, partial) and "pl_worker_init" in repr(worker_init_fn.func)
    return partial(worker_init_fn.func, rank=rank) if is_lightnings else worker_init_fn


def seeded_alike(worker_init_fn: Any, comm: Communicator) -> Any:
    """Return a ``worker_init_fn`` that seeds by share, not by rank, so workers that share a batch draw alike."""
    is_shared = comm.layout.batch_sharers > 1
    return seeded_for_rank(worker_init_fn, Shares.of_founders(comm).own or 0) if is_shared else worker_init_fn


def distributed_sampler_of(loader: object) -> DistributedSampler[Any] | None:
    found = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    return next((each for each in found if isinstance(each, DistributedSampler)), None)


def sharded(
    loader: Any,
    comm: Communicator,
    shares: Shares,
    seed: int | None = None,
    by_batch: bool = False,
    whole: bool = False,
    global_batch: int | None = None,
) -> Any:
    """Return a copy of an indexed loader that yields this worker's share. Every worker must call it.

    With ``whole``, the copy keeps its full length, and the batch queue decides which batches are this worker's.
    ``global_batch`` fixes the items in a step. No batch grows for that, so there may be more shares than workers.
    """
    proposals = comm.all_gather_object(
        "the set-up of a loader", (seed or torch.initial_seed(), length_of(loader.dataset))
    )
    seed, lengths = proposals[0][0], [length for _, length in proposals]
    if len(set(lengths)) > 1:
        raise ConfigurationError(
            f"A loader's data set has different sizes on the workers ({lengths}), so it cannot be shared out. "
            "If each worker already has its own part, pass use_distributed_sampler=False.",
            on_all_workers=True,
        )
    batches, batch_size = loader.batch_sampler, None if by_batch else batch_size_of_loader(loader)
    source = loader.sampler if batches is None else batches if batch_size is None else batches.sampler
    rank, workers = (0, 1) if whole else (shares.own or 0, shares.count)
    shards = ShardSampler(source, rank, workers, seed, batch_size or 1, batch_size is not None and batches.drop_last)
    shards.is_whole, shards.yields_batches = whole, batches is not None and batch_size is None
    _agree_on_batch_sizes(shards, comm, shares)
    if global_batch is not None and not whole:
        count = max(workers, -(-global_batch // min(shards.sizes)))
        shards.sizes = tuple(len(range(share, global_batch, count)) for share in range(count))
        shards.items_per_batch = shards.sizes[rank]
    shards.shared_order = shared_order_for(source, seed, comm)
    if batches is None or batch_size is not None:
        return with_sampler(loader, shards, shards.items_per_batch)
    return altered(loader, sampler=shards, batch_sampler=shards)


def sizes_by_share(sizes: Sequence[int], owned: Sequence[int | None], count: int) -> tuple[int, ...]:
    """Order the workers' batch sizes by the shares that they own. A share without a worker gets the smallest."""
    known = dict(zip(owned, sizes, strict=True))
    return tuple(known.get(share, min(sizes)) for share in range(count))


def _agree_on_batch_sizes(shards: ShardSampler, comm: Communicator, shares: Shares) -> None:
    own = shards.items_per_batch, shards.drop_last, shares.own
    sizes, drops, owned = zip(*comm.all_gather_object("the comparison of batch sizes", own), strict=True)
    sharers = comm.layout.batch_sharers
    if len(set(drops)) > 1:
        problem = f"drop_last differs between the workers ({list(drops)})"
    elif len(set(sizes)) > 1 and shards.is_whole:
        problem = f"sync_strategy=asynchronous deals out batches of one size, but the workers have {list(sizes)}"
    elif any(size != sizes[rank - rank % sharers] for rank, size in enumerate(sizes)):
        problem = f"workers that hold one replica together need one batch size, but they have {list(sizes)}"
    else:
        shards.sizes = shards.sizes if shards.is_whole else sizes_by_share(sizes, owned, shares.count)
        return
    raise ConfigurationError(f"A loader cannot be shared out: {problem}.", on_all_workers=True)
