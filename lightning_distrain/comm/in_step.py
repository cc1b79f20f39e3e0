"""The user's collectives inside a training step, whose results may go into the loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm.communicator import Communicator

_MOST_COUNTS = 8


def is_count(tensor: Tensor) -> bool:
    """Return whether the tensor holds only a few whole numbers."""
    if not 0 < tensor.numel() <= _MOST_COUNTS or tensor.requires_grad or tensor.dtype == torch.bool:
        return False
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    # The tolerance is for a mean that was multiplied back.
    return bool(((tensor - tensor.round()).abs() <= 4 * torch.finfo(torch.float32).eps * tensor.abs()).all())


def all_reduce(comm: Communicator, tensor: Tensor, op: str) -> Tensor:
    """Reduce ``tensor`` in place, and report small sums to the step watcher. A stand-in's count is taken as zero."""
    watcher, workers = comm.step_watcher, comm.world_size
    if op not in ("sum", "mean") or not _may_enter_loss(comm, tensor):
        return comm.all_reduce("all_reduce", tensor, op)
    own = (tensor.zero_() if watcher.leaves_out(tensor) else tensor).clone()
    result = comm.all_reduce("all_reduce", tensor, op)
    watcher.note_sum(own, result * workers if op == "mean" else result, workers)
    return result


def all_gather(comm: Communicator, tensor: Tensor, may_abstain: bool = False, sync_grads: bool = False) -> list[Tensor]:
    """Return the tensors of the workers that have a batch, in rank order. A stand-in's count is taken as zero.

    With ``may_abstain``, a stand-in's tensor is left out unless it is a single number.
    """
    watcher = comm.step_watcher
    abstains = may_abstain and watcher.abstains and tensor.dim() > 0
    own = torch.zeros_like(tensor) if watcher.leaves_out(tensor) and not abstains and not tensor.dim() else tensor
    parts = comm.all_gather("all_gather", own, abstains) or [own]
    if sync_grads and torch.is_grad_enabled() and tensor.requires_grad:
        return _with_gradients(comm, tensor, parts, abstains)
    if _may_enter_loss(comm, tensor) and all(part.shape == tensor.shape for part in parts):
        watcher.note_sum(own * (not abstains), torch.stack(parts).sum(0), comm.world_size)
    return parts


def watch_all_reduce(comm: Communicator, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Run ``ProcessGroup.allreduce``, and report a small sum to the step watcher, as ``all_reduce`` does."""
    op = args[1].reduceOp.op if len(args) == 2 and hasattr(args[1], "reduceOp") else None
    if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG) or not _is_watched(comm, group, args[0]):
        return original(group, *args, **kwargs)
    watcher, [tensor] = comm.step_watcher, args[0]
    own = (tensor.zero_() if watcher.leaves_out(tensor) else tensor).clone()
    work = _finished(original(group, *args, **kwargs))
    watcher.note_sum(own, tensor * group.size() if op == dist.ReduceOp.AVG else tensor, group.size())
    return work


def watch_all_gather(comm: Communicator, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Run ``ProcessGroup.allgather``, and report the sum of small tensors to the step watcher."""
    if len(args) != 3 or not _is_watched(comm, group, args[1]):
        return original(group, *args, **kwargs)
    work = _finished(original(group, *args, **kwargs))
    comm.step_watcher.note_sum(args[1][0], torch.stack(args[0][0]).sum(0), group.size())
    return work


def _is_watched(comm: Communicator, group: Any, inputs: Any) -> bool:
    is_single = group is dist.group.WORLD and isinstance(inputs, list) and len(inputs) == 1
    return is_single and _may_enter_loss(comm, inputs[0])


def _may_enter_loss(comm: Communicator, tensor: Tensor) -> bool:
    is_numbers = tensor.layout == torch.strided and tensor.dtype != torch.bool and not tensor.is_complex()
    return comm.step_watcher.is_before_loss and is_numbers and 0 < tensor.numel() <= _MOST_COUNTS


def _finished(work: Any) -> Any:
    if work is not None:
        work.wait()
    return work


def _with_gradients(comm: Communicator, tensor: Tensor, parts: list[Tensor], abstains: bool) -> list[Tensor]:
    comm.step_watcher.note_joint_loss()
    if len(parts) == comm.world_size:
        index: int | None = comm.rank
    else:
        present = [rank for rank, has in comm.all_gather_among_active("all_gather", not abstains).items() if has]
        index = present.index(comm.rank) if comm.rank in present else None
    return list(_Gathered.apply(tensor, comm, index, *(part.detach() for part in parts)))


class _Gathered(torch.autograd.Function):
    """Gives each worker's rows the gradient of the weighted mean of all workers' losses.

    The reducer multiplies a worker's gradient by its weight w, so its rows get the sum over all workers of their
    weight times their gradient for these rows, divided by w.
    """

    @staticmethod
    def forward(context: Any, own: Tensor, comm: Communicator, index: int | None, *parts: Tensor) -> tuple[Tensor, ...]:
        context.comm, context.index = comm, index
        return tuple(part.clone() for part in parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        comm, index, weight = context.comm, context.index, context.comm.step_watcher.share
        flat = torch.cat([each.reshape(-1) for each in gradients])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        total = comm.all_reduce("the backward pass of all_gather", flat * weight if weight else flat.zero_(), "sum")
        own = None
        if index is not None and weight:
            own = total.split([each.numel() for each in gradients])[index].view_as(gradients[index]) / weight
        return own, None, None, *[None] * len(gradients)
