"""How much the current micro-batch counts in the average."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.errors import ConfigurationError


def batch_size_of(batch: object, depth: int = 6) -> int | None:
    """The length of the first tensor in ``batch``, or None if there is none."""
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


class BatchWeights:
    """The weight that the user gave, else the batch's size, else 1. A stand-in batch always weighs 0."""

    def __init__(self) -> None:
        self.samples = 0
        """Of the batches that have had a backward pass."""
        self._uncounted = 0
        self._given: float | None = None
        self._input_size: int | None = None
        self._drawn: dict[object, int | None] = {}
        """For each running epoch the size of its batch, the latest last."""

    def set(self, weight: float | Tensor) -> None:
        try:
            value = float(weight)
        except (TypeError, ValueError, RuntimeError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise ConfigurationError(f"A batch weight must be one finite number, 0 or more, got {weight!r}.")
        self._given = value

    def note_input(self, inputs: object) -> None:
        self._input_size = batch_size_of(inputs)
        if not self._drawn:
            self._uncounted = self._input_size or 0

    def note_batch(self, epoch: object, size: int | None) -> None:
        if torch.is_grad_enabled():
            self._drawn.pop(epoch, None)
            self._drawn[epoch], self._uncounted = size, size or 0
            self._given = None

    def note_epoch_end(self, epoch: object) -> None:
        self._drawn.pop(epoch, None)

    def note_backward(self) -> None:
        """Without a loader of ours, a backward pass is the only sign that a batch is over."""
        self.samples, self._uncounted = self.samples + self._uncounted, 0
        if not self._drawn:
            self._given = None

    @property
    def is_stand_in(self) -> bool:
        return next(reversed(self._drawn.values()), None) == 0

    @property
    def current(self) -> float:
        if self.is_stand_in:
            return 0.0
        sizes = (self._given, next(reversed(self._drawn.values()), None), self._input_size, 1)
        return float(next(size for size in sizes if size is not None))
