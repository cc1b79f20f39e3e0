"""Which part of a parameter this worker holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_distrain.membership.layout import STAGE_SPEC


class ShardSpec(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    dim: int | None = None
    """The dimension along which the tensor is sharded. None: each holder has all of it."""
    start: int = 0
    length: int = 0
    holders: tuple[int, ...] | None = None
    """The pipeline stages that hold the tensor. None: all workers."""
    is_foreign: bool = False
    """Whether only other stages hold the tensor, so that it is empty here."""

    @property
    def source(self) -> int:
        """The rank in the group whose copy counts, for a tensor that is not sharded."""
        return 0 if self.holders is None else self.holders[0]

    @property
    def is_shared(self) -> bool:
        return self.dim is None and (self.holders is None or len(self.holders) > 1)

    def counts_on(self, part: int) -> bool:
        return self.dim is not None or part == self.source

    def take(self, whole: Any) -> Tensor:
        """Return a copy of this part of ``whole``, which is a tensor or anything with ``narrow`` and ``clone``."""
        if self.is_foreign:
            return torch.empty((0, *self.shape[1:]), dtype=whole.dtype)
        part: Tensor = (whole if self.dim is None else whole.narrow(self.dim, self.start, self.length)).clone()
        return part.contiguous()

    def put(self, part: Tensor, whole: Tensor) -> None:
        if not self.is_foreign:
            (whole if self.dim is None else whole.narrow(self.dim, self.start, self.length)).copy_(part)


def spec_of(tensor: Tensor) -> ShardSpec:
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor):
        return getattr(tensor, STAGE_SPEC, None) or ShardSpec(shape)
    placement, mesh = tensor.placements[0], tensor.device_mesh
    if not isinstance(placement, Shard):
        return ShardSpec(shape)
    dim = placement.dim % len(shape)
    start = min(shape[dim], -(-shape[dim] // mesh.size()) * mesh.get_local_rank())
    return ShardSpec(shape, dim, start, local_of(tensor).shape[dim])


def local_of(tensor: Tensor) -> Tensor:
    """Return a ``DTensor``'s local tensor, outside autograd and as the same object each time, or a plain one as is."""
    if not isinstance(tensor, DTensor):
        return tensor
    if hasattr(tensor._local_tensor, "wait"):
        tensor._local_tensor = tensor._local_tensor.wait()
    return tensor._local_tensor


def like(parameter: Tensor, local: Tensor) -> Tensor:
    """Wrap ``local`` as this worker's part of a tensor with the layout of ``parameter``."""
    if not isinstance(parameter, DTensor):
        return local
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())


class Piece(Tensor):
    """A ``DTensor`` parameter's local values and gradient, as a plain parameter for the exchange between replicas."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    whole: DTensor

    def follow(self) -> None:
        """Point at the parameter's current local values, as converting a module gives its parameters new memory."""
        if (local := local_of(self.whole)).data_ptr() != self.data_ptr():
            self.data = local.detach()

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.whole.requires_grad

    @property
    def grad(self) -> Tensor | None:
        if (grad := self.whole.grad) is None:
            return None
        assert isinstance(grad, DTensor)
        if grad.placements != self.whole.placements:  # Such as a sum that is still spread over the workers.
            grad = self.whole.grad = grad.redistribute(placements=self.whole.placements)
        local = local_of(grad)
        # An edit through the DTensor does not raise the version counter of its local tensor.
        if grad._version != getattr(grad, "_distrain_version", 0):
            grad._distrain_version = grad._version  # type: ignore[attr-defined]
            torch.autograd.graph.increment_version(local)
        return local

    @grad.setter
    def grad(self, local: Tensor | None) -> None:
        if local is None:
            self.whole.grad = None
        elif self.whole.grad is None or local_of(self.whole.grad) is not local:
            self.whole.grad = DTensor(local, self.whole._spec, requires_grad=False)


def piece_of(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return parameter
    piece = local_of(parameter).detach().as_subclass(Piece)
    piece.whole = parameter
    return piece
