"""Shows the user's data code another rank and number of workers than the job has at present.

A loader that shards by rank must go on reading the same part after the ranks have changed. Shown the rank of a lost
worker, it reads that worker's part.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist

from lightning_distrain.patching import Patches

_VARIABLES = ("RANK", "WORLD_SIZE")


class ShownPlace:
    """Overrides the default group's rank and size as one thread sees them. Collectives are not affected."""

    def __init__(self, patches: Patches) -> None:
        self._local, self._patches, self._is_patched = threading.local(), patches, False

    @property
    def current(self) -> tuple[int, int] | None:
        return getattr(self._local, "place", None)

    def set(self, place: tuple[int, int] | None) -> None:
        """Show this rank and number of workers from now on. None shows the true ones."""
        self._local.place = place
        if place is not None and not self._is_patched:
            self._is_patched = True
            for index, name in enumerate(("rank", "size")):
                self._patches.add(dist.ProcessGroup, name, partial(self._answer, index))

    @contextmanager
    def showing(self, place: tuple[int, int]) -> Iterator[None]:
        earlier, variables = self.current, {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self.set(place)
        os.environ.update({name: str(each) for name, each in zip(_VARIABLES, place, strict=True) if name in variables})
        try:
            yield
        finally:
            self.set(earlier)
            os.environ.update(variables)

    def _answer(self, index: int, original: Callable[[dist.ProcessGroup], int], group: dist.ProcessGroup) -> int:
        place = self.current
        return original(group) if place is None or group is not dist.group.WORLD else place[index]
