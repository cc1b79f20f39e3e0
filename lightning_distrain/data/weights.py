"""How much the current micro-batch counts in the average."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_distrain.comm.in_step import is_count
from lightning_distrain.comm.step_watcher import StepWatcher
from lightning_distrain.data.normalisation import Normalisation
from lightning_distrain.errors import ConfigurationError


def batch_size_of(batch: object, depth: int = 6) -> int | None:
    """Return the length of the first tensor in ``batch``, or None if there is none."""
    shape = getattr(batch, "shape", None)
    if isinstance(shape, tuple):
        return int(shape[0]) if shape else None
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, entry.name) for entry in dataclasses.fields(batch)]
    if depth and isinstance(batch, list | tuple):
        return next((size for part in batch if (size := batch_size_of(part, depth - 1)) is not None), None)
    return None


class BatchWeights(StepWatcher):
    """Tracks a batch's weight: the one that the user gave, else its size from the loader, else 1. A stand-in weighs 0.

    If the loss has been divided by a sum over the workers, as stock DDP needs it, all workers count equally.
    """

    def __init__(self) -> None:
        self.samples = 0
        """The number of samples that have had a backward pass. Only metrics use it, so it may come from a shape."""
        self.is_in_step = True
        """False in Trainer outside ``training_step``, where a backward pass is no part of training."""
        self.on_set: Callable[[], None] = lambda: None
        """A callback for when the user gives the current batch a weight."""
        self._uncounted = 0
        self._given: float | None = None
        self._drawn: dict[object, int | None] = {}
        """For each running epoch the size of its batch, the latest last."""
        self._of_this_step: set[object] = set()
        """The epochs whose batches go into the same loss."""
        self._awaits_backward = self._has_joint_loss = False
        self._normalisation = Normalisation()

    def set(self, weight: float | Tensor) -> None:
        try:
            value = float(weight)
        except (TypeError, ValueError, RuntimeError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise ConfigurationError(f"A batch weight must be one finite number, 0 or more, got {weight!r}.")
        self._given = value
        self.on_set()

    def note_input(self, inputs: object) -> None:
        if not self._drawn:
            self._uncounted = batch_size_of(inputs) or 0

    def note_batch(self, epoch: object, size: int | None, data: object) -> None:
        if torch.is_grad_enabled():
            self._drawn.pop(epoch, None)
            self._drawn[epoch], self._uncounted = size, (batch_size_of(data) or 0) if size is None else size
            self._of_this_step = {epoch, *(self._of_this_step if self._awaits_backward else ())}
            self._given, self._awaits_backward, self.on_set = None, True, lambda: None
            self._has_joint_loss = False
            self._normalisation.begin_step()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the current batch's size after the block, so that batches drawn inside do not make it a stand-in."""
        drawn = dict(self._drawn)
        try:
            yield
        finally:
            self._drawn.update({epoch: size for epoch, size in drawn.items() if epoch in self._drawn})

    def note_epoch_end(self, epoch: object) -> None:
        self._drawn.pop(epoch, None)
        self._of_this_step.discard(epoch)
        if not self._drawn:
            self.note_step_end()

    def note_loss(self, loss: object) -> None:
        self._normalisation.note_loss(loss)

    def note_step_end(self) -> None:
        self._awaits_backward = False
        self._normalisation.stop_watching()

    def note_backward(self) -> None:
        """Count the batch's samples. Without a loader of ours, also clear its weight, as nothing else ends a batch."""
        self.samples, self._uncounted, self._awaits_backward = self.samples + self._uncounted, 0, False
        self.on_set = lambda: None
        if not self._drawn:
            self._given = None

    def note_sum(self, own: Tensor, total: Tensor, workers: int) -> None:
        if self.is_before_loss:
            self._normalisation.note_sum(own, total, workers)

    def leaves_out(self, tensor: Tensor) -> bool:
        return self.abstains and is_count(tensor) and (self._normalisation.counts_ones or bool(tensor.max() > 1))

    def note_joint_loss(self) -> None:
        self._has_joint_loss = True

    @property
    def is_stand_in(self) -> bool:
        return self._size == 0

    @property
    def abstains(self) -> bool:
        return self.is_before_loss and self.is_stand_in

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def is_normalised(self) -> bool:
        return self._normalisation.is_found and self._given is None

    @property
    def current(self) -> float:
        if self.is_stand_in:
            # The user has multiplied by the number of workers, so a stand-in counts, with a gradient of zero.
            return float(self.is_normalised and not self._has_joint_loss)
        if self._given is not None:
            return self._given
        return 1.0 if self.is_normalised else float(self._size or 1)

    @property
    def share(self) -> float:
        return 0.0 if self.is_stand_in else self.current

    @property
    def is_before_loss(self) -> bool:
        return self._awaits_backward and bool(self._drawn)

    @property
    def _size(self) -> int | None:
        sizes = [self._drawn[epoch] for epoch in self._of_this_step] or list(self._drawn.values())[-1:] or [None]
        return None if None in sizes else sum(filter(None, sizes))
