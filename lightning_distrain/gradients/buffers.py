"""Keeps buffers equal on all workers without sending the constant ones again at every step."""

import torch
from torch import Tensor, nn

from lightning_distrain.averaging.consistency import broadcast_tensors
from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.gradients.writes import ChangeDetector


class Buffers:
    """Compares each buffer with a copy until it changes, and from then on broadcasts it with every exchange.

    Buffers outside the ``state_dict`` are caches, which may rightly differ, and are left alone.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._places: list[tuple[nn.Module, str]] = []
        self._changing: list[int] = []
        self._constant: list[int] = []
        self._copy: Tensor | None = None
        self._lengths: list[int] = []
        self._to_report: list[int] = []
        self._detector: ChangeDetector | None = None

    def reconnect(self, comm: Communicator) -> None:
        """Switch to ``comm``, and report the changing buffers again, as the workers may disagree on them."""
        self._to_report = sorted({*self._changing, *self._to_report, *self._differing()})
        self._comm, self._changing, self._constant = comm, [], list(range(len(self._places)))
        self.take_copy()

    def watch(self, modules: list[nn.Module]) -> None:
        changing = {self._places[index] for index in self._changing}
        self._places = list(_places(modules).values())
        self._changing = [index for index, place in enumerate(self._places) if place in changing]
        self._constant = [index for index, place in enumerate(self._places) if place not in changing]
        self.take_copy()

    def tensors(self) -> list[Tensor]:
        return list(map(self._buffer, range(len(self._places))))

    def take_copy(self) -> None:
        self._detector = None
        if self._constant and self._comm.world_size > 1:
            parts = self._constant_bytes()
            self._copy, self._lengths = torch.cat(parts), [len(part) for part in parts]
        else:
            self._copy = None

    def newly_changed(self) -> list[int]:
        """Return the buffers that are no longer constant. A GPU is waited for only if one may have been written to."""
        buffers, copy = list(map(self._buffer, self._constant)), self._copy
        if self._detector and not self._detector.suspects(buffers, self._any_differs):
            return self._to_report
        differing = self._differing()
        self._detector = ChangeDetector(buffers) if copy is not None and copy.is_cuda and not differing else None
        return self._to_report + differing

    def synchronise(self, newly_changed: list[list[int]], source: int) -> None:
        """Broadcast the changing buffers from worker ``source``. ``newly_changed`` has each worker's new ones."""
        self._to_report = []
        if changed := set().union(*newly_changed):
            self._changing = sorted(changed.union(self._changing))
            self._constant = [index for index in self._constant if index not in changed]
            self.take_copy()
        if self._changing:
            broadcast_tensors(self._comm, "the broadcast of buffers", list(map(self._buffer, self._changing)), source)

    def _any_differs(self) -> Tensor:
        assert self._copy is not None
        return torch.cat(self._constant_bytes()).ne(self._copy).any()

    def _differing(self) -> list[int]:
        if self._copy is None or torch.equal(torch.cat(parts := self._constant_bytes()), self._copy):
            return []
        pairs = zip(self._constant, parts, self._copy.split(self._lengths), strict=True)
        return [index for index, *pair in pairs if not torch.equal(*pair)]

    def _buffer(self, index: int) -> Tensor:
        buffer = getattr(*self._places[index], None)
        return torch.empty(0) if buffer is None else buffer

    def _constant_bytes(self) -> list[Tensor]:
        return [wire.as_bytes(self._buffer(index)).to(self._comm.device) for index in self._constant]


def persistent_buffers(modules: list[nn.Module]) -> dict[str, Tensor]:
    return {key: getattr(*place) for key, place in _places(modules).items()}


def _places(modules: list[nn.Module]) -> dict[str, tuple[nn.Module, str]]:
    owners: dict[nn.Module, str] = {}
    for index, module in enumerate(modules):
        for path, owner in module.named_modules():
            owners.setdefault(owner, f"buffer{index}:{path}.".replace("_orig_mod.", "").replace(":.", ":"))
    return {
        prefix + name: (owner, name)
        for owner, prefix in owners.items()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in owner._non_persistent_buffers_set and not buffer.is_sparse
    }
