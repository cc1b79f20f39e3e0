"""The settings of one pass over a loader, and the batches that it yields."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from lightning_distrain.data.dealing import Tail

END = object()


@dataclass(frozen=True)
class Batch:
    data: Any
    size: int | None
    """Its number of samples, or None if the loader does not know it."""


@dataclass(frozen=True)
class Pass:
    """What one pass over a loader depends on."""

    seed: int
    """The seed of the pass, derived from the global generator at the start of the epoch."""
    number: int = 0
    """The number of the epoch."""
    first_step: int = 0
    """The step to start at. Earlier batches were read before a resume."""
    is_training: bool = False
    tail: Callable[[], Tail] = lambda: Tail.EVEN


def copy_containers(batch: Any, depth: int = 3) -> Any:
    """Copy a batch's containers but not its tensors, as a step may change them, as with ``batch.pop("labels")``."""
    if depth and isinstance(batch, MutableMapping):
        twin = copy.copy(batch)
        twin.update({key: copy_containers(part, depth - 1) for key, part in batch.items()})
        return twin
    if depth and type(batch) in (list, tuple):
        return type(batch)(copy_containers(part, depth - 1) for part in batch)
    return batch
