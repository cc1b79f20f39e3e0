"""``PreparedLoader``: what ``accelerator.prepare`` returns for a ``DataLoader``."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends.huggingface.training_loader import TrainingLoader


class Passes(Protocol):
    """What a prepared loader needs of its accelerator."""

    @property
    def num_processes(self) -> int: ...

    def _batches_of(self, loader: "PreparedLoader") -> Iterator[Any]: ...


class PreparedLoader:
    """Yields this worker's batches, for training or for evaluation. Other attributes are the ``DataLoader``'s."""

    remainder = -1
    """Tells Accelerate that no samples are repeated to fill the last step."""

    def __init__(self, source: Any, accelerator: Passes) -> None:
        self.source, self.skipped, self._accelerator = source, 0, accelerator
        self.moves_batches = True
        self._dataloader: TrainingLoader | None = None
        """The loader for training passes. ``restore`` knows a loader's wrapper by this name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __iter__(self) -> Iterator[Any]:
        return self._accelerator._batches_of(self)

    def __len__(self) -> int:
        if self._dataloader is None:
            return -(-len(self.source) // self._accelerator.num_processes) - self.skipped
        return len(self._dataloader) - self.skipped

    @property
    def training(self) -> TrainingLoader:
        assert self._dataloader is not None
        return self._dataloader

    @property
    def end_of_dataloader(self) -> bool:
        return self.training.is_at_end()

    @property
    def total_batch_size(self) -> int:
        return int(self.source.batch_size * self._accelerator.num_processes)

    @property
    def multiprocessing_context(self) -> NoReturn:
        """Refuse the code that reads all of a loader's arguments to make another, which would bypass the job."""
        raise ConfigurationError(
            "A prepared loader cannot be rebuilt. To skip batches, call accelerator.skip_first_batches(loader, count).",
            on_all_workers=True,
        )

    def set_epoch(self, epoch: int) -> None:
        if self._dataloader is not None:
            self._dataloader.next_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the place in it. Every worker must call it."""
        return self.training.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.training.load_state_dict(saved)

    def skipping(self, steps: int) -> "PreparedLoader":
        """Return a loader whose passes begin after so many steps."""
        twin = copy.copy(self)
        twin.skipped = steps
        return twin
