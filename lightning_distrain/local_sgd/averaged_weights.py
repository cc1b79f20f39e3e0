"""Puts the workers' mean weights in the model for a while, and each worker's own back afterwards."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from lightning_distrain.averaging.consistency import average_differing, checksums
from lightning_distrain.comm.communicator import Communicator

_LABEL = "the averaging of the workers' weights"


class AveragedWeights:
    """So a validation or a checkpoint sees the same weights on every worker, and does not change the run."""

    def __init__(self, comm: Communicator, tensors: Callable[[], dict[str, Tensor]]) -> None:
        self.is_swapped_in = False
        self.own: dict[str, Tensor] = {}
        """While shown: this worker's values of the tensors that differ between workers."""
        self.sums: dict[str, int] = {}
        """While shown: checksums, by which we see what the user has changed since."""
        self._comm, self._tensors = comm, tensors

    def is_swapped_in_everywhere(self) -> bool:
        """Every worker must ask."""
        return all(self._comm.all_gather_object(_LABEL, self.is_swapped_in and not self._edited(self._tensors())))

    def swap_in(self) -> None:
        """Every worker must call it, with its own weights in the model."""
        tensors = self._tensors()
        self.own = average_differing(self._comm, _LABEL, tensors)
        self.is_swapped_in, self.sums = True, checksums(tensors)

    def swap_out(self) -> set[str]:
        """Needs no other worker. Returns the names whose values the user has changed, which stay as they are."""
        if not self.is_swapped_in:
            return set()
        tensors = self._tensors()
        edited = self._edited(tensors)
        for name in self.own.keys() & tensors.keys() - edited:
            tensors[name].data.copy_(self.own[name])
        self.is_swapped_in, self.own, self.sums = False, {}, {}
        return edited

    def forget(self, names: Iterable[str]) -> None:
        """The model's values of these become the worker's own."""
        for name in list(names):
            self.own.pop(name, None)
            self.sums.pop(name, None)

    def load(self, own: Mapping[str, Tensor], sums: Mapping[str, int]) -> None:
        """From a checkpoint, whose agreed weights are in the model."""
        self.is_swapped_in = True
        self.own |= own
        self.sums |= sums

    def _edited(self, tensors: Mapping[str, Tensor]) -> set[str]:
        now = checksums({name: tensor for name, tensor in tensors.items() if name in self.sums})
        return {name for name in now if now[name] != self.sums[name]}
