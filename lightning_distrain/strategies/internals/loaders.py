"""Has a Lightning loop set up its loaders with our sharding, and with lengths on which all workers agree."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.errors import Regrouped
from lightning_distrain.strategies.internals.names import patch
from lightning_distrain.training.data.reader import Reader
from lightning_distrain.training.loader import seeded_alike
from lightning_distrain.training.loader_workers import outlast_sigterm
from lightning_distrain.training.worker_random import WorkerRandom


class _Measured:
    """Stands in for a loader while Lightning counts batches: it has the longest worker's length, and gives nothing."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.loader, self.length = reader, reader.loader, reader.longest
        self.sampler = getattr(self.loader, "sampler", None)
        self.worker_init_fn = getattr(self.loader, "worker_init_fn", False)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def real(self, courier: Courier, is_fitting: bool) -> Any:
        if self.worker_init_fn:
            self.loader.worker_init_fn = seeded_alike(self.worker_init_fn, courier)
        if is_fitting:
            outlast_sigterm(self.loader)
        return self.loader


def adapt_setup(
    trainer: Any, loop: Any, courier: Courier, random: WorkerRandom, prepare: Callable[[Any], Any], undo: ExitStack
) -> list[Reader]:
    """Return a list that holds a reader for each of the loop's loaders, whenever those are set up."""
    readers: list[Reader] = []

    @undo.callback
    def close() -> None:
        for reader in readers:
            reader.close()

    def measure(_: object, loader: Any) -> _Measured:
        reader = Reader(prepare(loader), courier, random, wants_sharding(trainer))
        lengths = courier.share("the agreement on a loader's length", reader.length())
        reader.longest = None if None in lengths else max(lengths)
        return _Measured(reader)

    job = courier.job

    def setup_data(original: Callable[[], None]) -> None:
        """Loaders are made anew for other workers, as the user's may shard by rank."""
        if not readers or (loaders_made_for(loop) != job.members and not job.is_detached):
            loop._combined_loader = None
        earlier = loop._combined_loader
        job.persist(partial(set_up, original))
        if loop._combined_loader is not earlier and not job.is_detached:
            loop._distrain_members = job.members

    def set_up(original: Callable[[], None]) -> None:
        with ExitStack() as during:
            patch(during, trainer._data_connector, "_requires_distributed_sampler", lambda *_: False)
            patch(during, trainer.strategy, "process_dataloader", measure)
            try:
                original()
            except Regrouped:
                loop._combined_loader = None
                raise
            finally:
                combined = loop._combined_loader
                if combined is not None and any(isinstance(each, _Measured) for each in combined.flattened):
                    readers[:] = [each.reader for each in combined.flattened]
                    combined.flattened = [each.real(courier, trainer.state.fn == "fit") for each in combined.flattened]

    patch(undo, loop, "setup_data", setup_data)
    return readers


def loaders_made_for(loop: Any) -> list[str] | None:
    return getattr(loop, "_distrain_members", None)


def wants_sharding(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)
