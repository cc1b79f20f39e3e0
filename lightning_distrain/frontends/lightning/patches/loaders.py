"""Makes a Lightning loop set up its loaders with our sharding, and with lengths on which all workers agree."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.data import starts
from lightning_distrain.data.loader import seeded_alike
from lightning_distrain.data.loader_workers import outlast_sigterm
from lightning_distrain.data.plan import Plan
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.shares import Shares
from lightning_distrain.errors import Reconfigured
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.rng.worker_random import WorkerRandom


class _Measured:
    """A placeholder for a loader while Lightning counts batches. It is empty, with the workers' greatest length."""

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

    def real(self, comm: Communicator, is_fitting: bool) -> Any:
        if self.worker_init_fn:
            self.loader.worker_init_fn = seeded_alike(self.worker_init_fn, comm)
        if is_fitting:
            outlast_sigterm(self.loader)
        return self.loader


def adapt_setup(
    trainer: Any,
    loop: Any,
    comm: Communicator,
    random: WorkerRandom,
    prepare: Callable[[Any, Shares], Any],
    undo: ExitStack,
    resize: Callable[[Any], Any] = lambda loader: loader,
    plan: Plan | None = None,
) -> list[Reader]:
    """Patch the loop's ``setup_data``, and return a list that it fills with a reader for each loader.

    Training data stays divided among the job's original workers. Evaluation data is divided anew among the present
    workers, unless the user has split it.
    """
    readers: list[Reader] = []
    job, source, is_training = comm.job, loop._data_source, loop is trainer.fit_loop

    @undo.callback
    def close() -> None:
        for reader in readers:
            reader.close()

    def remake(index: int) -> Any:
        """Make loader ``index`` again, calling the hook on a copy of the module, as it may keep what it makes."""
        twin = object.__new__(type(source.instance))
        vars(twin).update(vars(source.instance))
        made, combined = getattr(twin, source.name)(), module_beside(trainer, "utilities").CombinedLoader
        return resize((made if isinstance(made, combined) else combined(made)).flattened[index])

    def measure(shares: Shares, numbers: Iterator[int], _: object, loader: Any) -> _Measured:
        name = f"{trainer.state.fn.value}/{source.name}/{(index := next(numbers))}"
        loader = resize(loader)
        ours = shares if plan is None else plan.shares_for(loader)
        reader = Reader(prepare(loader, ours), comm, random, wants_sharding(trainer), name, ours, shares)
        reader.remake = partial(remake, index) if source.is_module() else None
        lengths = comm.all_gather_object("the agreement on a loader's length", reader.length())
        reader.longest = None if None in lengths else max(lengths)
        if is_training and reader.is_split_by_user and reader.longest is not None:
            reader.longest = starts.longest_with_lost(reader, reader.longest)
        return _Measured(reader)

    def setup_data(original: Callable[[], None]) -> None:
        has_changed = loaders_made_for(loop) != job.members and not job.is_detached
        if not readers or (has_changed and not is_training):
            loop._combined_loader = None
        earlier = loop._combined_loader
        job.retry_on_reconfigure(partial(set_up, original))
        if loop._combined_loader is not earlier and not job.is_detached:
            loop._distrain_members = job.members

    def choose_shares() -> Shares:
        limit = getattr(trainer, f"limit_{source.name.removesuffix('_dataloader')}_batches")
        if is_training or isinstance(limit, int) or limit < 1:  # A limit counts each share's batches.
            return Shares.of_founders(comm)
        if loop._combined_loader is not None or Shares.of_present(comm).made_by is None:
            return Shares.of_present(comm)
        is_split = any(
            comm.all_gather_object("the set-up of the loaders", any(map(starts.is_known_to_differ, readers)))
        )
        return Shares.of_founders(comm) if is_split else Shares.of_present(comm)

    def as_founder(original: Callable[[], Any]) -> Any:
        with job.showing(job.founding.rank, job.founding.world_size):
            return original()

    def set_up(original: Callable[[], None]) -> None:
        with ExitStack() as during:
            shares = choose_shares()
            if shares.made_by is None:
                patch(during, source, "dataloader", as_founder)
            patch(during, trainer._data_connector, "_requires_distributed_sampler", lambda *_: False)
            patch(during, trainer.strategy, "process_dataloader", partial(measure, shares, itertools.count()))
            try:
                original()
            except Reconfigured:
                loop._combined_loader = None
                raise
            finally:
                combined = loop._combined_loader
                if combined is not None and any(isinstance(each, _Measured) for each in combined.flattened):
                    readers[:] = [each.reader for each in combined.flattened]
                    combined.flattened = [each.real(comm, trainer.state.fn == "fit") for each in combined.flattened]

    patch(undo, loop, "setup_data", setup_data)
    return readers


def loaders_made_for(loop: Any) -> list[str] | None:
    return getattr(loop, "_distrain_members", None)


def wants_sharding(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)
