"""Swaps the workers' averaged weights into the model, and each worker's own back afterwards."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.averaging.consistency import average_differing
from lightning_distrain.comm.communicator import Communicator

_LABEL = "the averaging of the workers' weights"


class AveragedWeights:
    """Gives a validation or a checkpoint the same weights on every worker, without changing the run."""

    def __init__(self, comm: Communicator, tensors: Callable[[], dict[str, Tensor]]) -> None:
        self.is_swapped_in = self._is_rounded = False
        self.own: dict[str, Tensor] = {}
        """This worker's values of the tensors that differ between workers, while the averages are swapped in."""
        self.sums: dict[str, int] = {}
        """The checksums of the swapped-in tensors, which reveal what the user has changed since."""
        self._comm, self._tensors = comm, tensors

    def is_swapped_in_everywhere(self, exactly: bool) -> bool:
        """Return whether all workers have the averages swapped in and unedited. Every worker must call it."""
        is_usable = self.is_swapped_in and not (exactly and self._is_rounded)
        return all(self._comm.all_gather_object(_LABEL, is_usable and not self._edited(self._tensors())))

    def swap_in(self, known: Mapping[str, Tensor]) -> None:
        """Replace this worker's weights with the averages, of which some are ``known``. Every worker must call it."""
        tensors = self._tensors()
        self.own = average_differing(self._comm, _LABEL, {name: tensors[name] for name in tensors if name not in known})
        for name, mean in known.items():
            if not torch.equal(own := tensors[name].data, mean.to(own.dtype)):
                self.own[name] = own.clone()
                own.copy_(mean)
        self.is_swapped_in, self._is_rounded, self.sums = True, bool(known), checksums(tensors)

    def swap_out(self) -> set[str]:
        """Restore this worker's weights, without a collective. Keep the user's edits, and return their names."""
        if not self.is_swapped_in:
            return set()
        tensors = self._tensors()
        edited = self._edited(tensors)
        for name in self.own.keys() & tensors.keys() - edited:
            tensors[name].data.copy_(self.own[name])
        self.is_swapped_in, self.own, self.sums = False, {}, {}
        return edited

    def forget(self, names: Iterable[str]) -> None:
        """Keep the model's current values of the named tensors as this worker's own."""
        for name in list(names):
            self.own.pop(name, None)
            self.sums.pop(name, None)

    def load(self, own: Mapping[str, Tensor], sums: Mapping[str, int]) -> None:
        """Load the saved values to restore at ``swap_out``. The model must hold the saved averaged weights."""
        self.is_swapped_in = self._is_rounded = True  # The saved state does not say whether they are exact.
        self.own |= own
        self.sums |= sums

    def _edited(self, tensors: Mapping[str, Tensor]) -> set[str]:
        now = checksums({name: tensor for name, tensor in tensors.items() if name in self.sums})
        return {name for name in now if now[name] != self.sums[name]}
