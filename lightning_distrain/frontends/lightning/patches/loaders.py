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


class LoaderSetup:
    """Runs a loop's ``setup_data``, and keeps a reader for each of its loaders.

    Training data stays divided among the job's original workers. Evaluation data is divided anew among the present
    workers, unless the user has split it.
    """

    def __init__(
        self,
        trainer: Any,
        loop: Any,
        comm: Communicator,
        random: WorkerRandom,
        prepare: Callable[[Any, Shares], Any],
        undo: ExitStack,
        resize: Callable[[Any], Any] = lambda loader: loader,
        plan: Plan | None = None,
    ) -> None:
        self.readers: list[Reader] = []
        self._trainer, self._loop, self._source, self._comm = trainer, loop, loop._data_source, comm
        self._random, self._prepare, self._resize, self._plan = random, prepare, resize, plan
        self._is_training = loop is trainer.fit_loop
        self._made_for: list[str] | None = None
        undo.callback(self._close)

    def run(self, setup_data: Callable[[], None]) -> None:
        loop, job = self._loop, self._comm.job
        has_changed = self._made_for != job.members and not job.is_detached
        if not self.readers or (has_changed and not self._is_training):
            loop._combined_loader = None
        earlier = loop._combined_loader
        job.retry_on_reconfigure(partial(self._attempt, setup_data))
        if loop._combined_loader is not earlier and not job.is_detached:
            self._made_for = job.members

    def _close(self) -> None:
        for reader in self.readers:
            reader.close()

    def _attempt(self, setup_data: Callable[[], None]) -> None:
        trainer, loop, shares = self._trainer, self._loop, self._choose_shares()
        with ExitStack() as during:
            if shares.made_by is None:
                # A hook that splits the data by rank must make the same share after a loss.
                patch(during, self._source, "dataloader", self._as_founder)
            # Lightning's sampler would pad the shares.
            patch(during, trainer._data_connector, "_requires_distributed_sampler", lambda *_: False)
            # Lightning would take this worker's length for everyone's.
            patch(during, trainer.strategy, "process_dataloader", partial(self._measure, shares, itertools.count()))
            try:
                setup_data()
            except Reconfigured:
                loop._combined_loader = None
                raise
            finally:
                combined = loop._combined_loader
                if combined is not None and any(isinstance(each, _Measured) for each in combined.flattened):
                    self.readers[:] = [each.reader for each in combined.flattened]
                    is_fitting = trainer.state.fn == "fit"
                    combined.flattened = [each.real(self._comm, is_fitting) for each in combined.flattened]

    def _choose_shares(self) -> Shares:
        comm, stage = self._comm, self._source.name.removesuffix("_dataloader")
        limit = getattr(self._trainer, f"limit_{stage}_batches")
        if self._is_training or isinstance(limit, int) or limit < 1:  # A limit counts each share's batches.
            return Shares.of_founders(comm)
        if self._loop._combined_loader is not None or Shares.of_present(comm).made_by is None:
            return Shares.of_present(comm)
        differs = any(map(starts.is_known_to_differ, self.readers))
        is_split = any(comm.all_gather_object("the set-up of the loaders", differs))
        return Shares.of_founders(comm) if is_split else Shares.of_present(comm)

    def _as_founder(self, original: Callable[[], Any]) -> Any:
        job = self._comm.job
        with job.showing(job.founding.rank, job.founding.world_size):
            return original()

    def _measure(self, shares: Shares, numbers: Iterator[int], _: object, loader: Any) -> _Measured:
        trainer, comm, loader = self._trainer, self._comm, self._resize(loader)
        name = f"{trainer.state.fn.value}/{self._source.name}/{(index := next(numbers))}"
        ours = shares if self._plan is None else self._plan.shares_for(loader)
        reader = Reader(self._prepare(loader, ours), comm, self._random, wants_sharding(trainer), name, ours, shares)
        reader.remake = partial(self._remake, index) if self._source.is_module() else None
        lengths = comm.all_gather_object("the agreement on a loader's length", reader.length())
        reader.longest = None if None in lengths else max(lengths)
        if self._is_training and reader.is_split_by_user and reader.longest is not None:
            reader.longest = starts.longest_with_lost(reader, reader.longest)
        return _Measured(reader)

    def _remake(self, index: int) -> Any:
        """Make loader ``index`` again, calling the hook on a copy of the module, as it may keep what it makes."""
        twin = object.__new__(type(self._source.instance))
        vars(twin).update(vars(self._source.instance))
        made, combined = getattr(twin, self._source.name)(), module_beside(self._trainer, "utilities").CombinedLoader
        return self._resize((made if isinstance(made, combined) else combined(made)).flattened[index])


def wants_sharding(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)
