"""The user's collectives inside a training step, whose results may go into the loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm.courier import Courier
from lightning_distrain.patching import replace_on_class

_MOST_COUNTS = 8


def is_count(tensor: Tensor) -> bool:
    """Whether it holds a few whole numbers."""
    if not 0 < tensor.numel() <= _MOST_COUNTS or tensor.requires_grad or tensor.dtype == torch.bool:
        return False
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    # The tolerance is for a mean that was multiplied back.
    return bool(((tensor - tensor.round()).abs() <= 4 * torch.finfo(torch.float32).eps * tensor.abs()).all())


def all_reduce(courier: Courier, tensor: Tensor, op: str) -> Tensor:
    """In place. A stand-in's count is taken as zero."""
    watcher, is_sum = courier.step_watcher, op in ("sum", "mean")
    if is_sum and watcher.abstains and is_count(tensor):
        tensor.zero_()
    result = courier.all_reduce("all_reduce", tensor, op)
    if is_sum and result.numel() <= _MOST_COUNTS:
        watcher.note_sum(result * courier.world_size if op == "mean" else result)
    return result


def all_gather(courier: Courier, tensor: Tensor, may_abstain: bool = False, sync_grads: bool = False) -> list[Tensor]:
    """Return the tensors of the workers that have a batch, in rank order. A stand-in's count is taken as zero.

    With ``may_abstain``, anything else from a stand-in is left out.
    """
    watcher = courier.step_watcher
    is_zeroed = watcher.abstains and tensor.dim() == 0 and is_count(tensor)
    abstains = may_abstain and watcher.abstains and not is_zeroed
    parts = courier.all_gather("all_gather", torch.zeros_like(tensor) if is_zeroed else tensor, abstains) or [tensor]
    if sync_grads and torch.is_grad_enabled() and tensor.requires_grad:
        return _with_gradients(courier, tensor, parts, abstains)
    if watcher.is_before_loss and all(part.numel() == 1 and part.dtype != torch.bool for part in parts):
        watcher.note_sum(torch.stack([part.reshape(()) for part in parts]).sum())
    return parts


def watch_torch_collectives(courier: Courier) -> None:
    """Until the job ends, treat a count in ``torch.distributed.all_reduce`` or ``all_gather`` in the same way."""

    def is_watched(group: Any, inputs: Any) -> bool:
        is_small = (
            courier.step_watcher.is_before_loss
            and isinstance(inputs, list)
            and len(inputs) == 1
            and inputs[0].numel() <= _MOST_COUNTS
        )
        return is_small and group is dist.group.WORLD and inputs[0].layout == torch.strided

    def reduce(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        op = args[1].reduceOp.op if len(args) == 2 and hasattr(args[1], "reduceOp") else None
        if op is None or not is_watched(group, args[0]) or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            return original(group, *args, **kwargs)
        watcher, [tensor] = courier.step_watcher, args[0]
        if watcher.abstains and is_count(tensor):
            tensor.zero_()
        work = _finished(original(group, *args, **kwargs))
        watcher.note_sum(tensor * group.size() if op == dist.ReduceOp.AVG else tensor)
        return work

    def gather(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            len(args) != 3
            or not is_watched(group, args[1])
            or args[1][0].numel() != 1
            or args[1][0].dtype == torch.bool
        ):
            return original(group, *args, **kwargs)
        work = _finished(original(group, *args, **kwargs))
        courier.step_watcher.note_sum(torch.stack(args[0][0]).sum())
        return work

    for name, replacement in (("allreduce", reduce), ("allgather", gather)):
        courier.job.patches.pop(name, lambda: None)()  # An earlier strategy's.
        courier.job.patches[name] = replace_on_class(dist.ProcessGroup, name, replacement)


def _finished(work: Any) -> Any:
    if work is not None:
        work.wait()
    return work


def _with_gradients(courier: Courier, tensor: Tensor, parts: list[Tensor], abstains: bool) -> list[Tensor]:
    courier.step_watcher.note_joint_loss()
    if len(parts) == courier.world_size:
        index: int | None = courier.rank
    else:
        present = [rank for rank, has in courier.share_among_active("all_gather", not abstains).items() if has]
        index = present.index(courier.rank) if courier.rank in present else None
    return list(_Gathered.apply(tensor, courier, index, *(part.detach() for part in parts)))


class _Gathered(torch.autograd.Function):
    """Gives each worker's rows the gradient of the weighted mean of all workers' losses.

    The reducer multiplies a worker's gradient by its weight w, so its rows get the sum over all workers of their
    weight times their gradient for these rows, divided by w.
    """

    @staticmethod
    def forward(context: Any, own: Tensor, courier: Courier, index: int | None, *parts: Tensor) -> tuple[Tensor, ...]:
        context.courier, context.index = courier, index
        return tuple(part.clone() for part in parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        courier, index, weight = context.courier, context.index, context.courier.step_watcher.share
        flat = torch.cat([each.reshape(-1) for each in gradients])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        total = courier.all_reduce("the backward pass of all_gather", flat * weight if weight else flat.zero_(), "sum")
        own = None
        if index is not None and weight:
            own = total.split([each.numel() for each in gradients])[index].view_as(gradients[index]) / weight
        return own, None, None, *[None] * len(gradients)
