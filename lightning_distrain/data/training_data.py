"""What the loaders and epochs of one training run have in common."""

from collections.abc import Callable
from typing import Protocol
from weakref import WeakValueDictionary

from torch import nn

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.signals import Signals
from lightning_distrain.config import DistributedConfig
from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.data.plan import Plan
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.weights import BatchWeights
from lightning_distrain.membership.store_keys import StoreKeys
from lightning_distrain.rng.worker_random import WorkerRandom


class Model(Protocol):
    """What an epoch needs to know of the ``Replica`` that it feeds."""

    @property
    def modules(self) -> list[nn.Module]: ...

    @property
    def steps_alone(self) -> bool: ...

    @property
    def is_asynchronous(self) -> bool: ...

    def common_updates(self) -> list[int]: ...

    def before_batch(self) -> None: ...

    def resume_window(self, is_owed: bool) -> None: ...


class TrainingData:
    def __init__(
        self, config: DistributedConfig, comm: Communicator, model: Model, keys: StoreKeys, signals: Signals
    ) -> None:
        self.config, self.comm, self.model, self.keys, self.signals = config, comm, model, keys, signals
        self.weights = comm.step_watcher = BatchWeights()
        self.random = WorkerRandom(comm)
        self.plan = Plan(comm)
        self.readers: WeakValueDictionary[int, Reader] = WeakValueDictionary()
        """The training loaders, by a number that is the same on all workers."""
        self.epochs: dict[object, CatchUp | None] = {}
        """The epochs that are under way, each with the batches that it takes over from lost workers."""
        self.on_draw: Callable[[CatchUp], None] = lambda _: None
        """A callback for each batch that is drawn in an epoch that can take over lost workers' batches."""
        self.drop_window: Callable[[int], bool] = lambda _: False
        """Drops the accumulated gradients if the loop can go back to that step for them, and returns whether it did."""
        self.saves_window: Callable[[], bool] = lambda: True
        """Returns whether a resume would keep the gradients that this worker has not yet exchanged."""
        self.loader_batch_sizes: list[int | None] = []
        self.loader_workers = 0
        self.accumulation = config.gradient_accumulation_steps or 1
        self.is_evaluating = False
        """Whether a loop over evaluation data is under way, so that a forward pass is not training."""
