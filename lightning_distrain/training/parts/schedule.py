"""Runs a traced stage under a schedule of ``torch.distributed.pipelining``."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_distrain.comm.mesh import Mesh
from lightning_distrain.training.parts.base import refusal
from lightning_distrain.training.parts.stages import Trace

_END = torch.empty((), dtype=torch.float32, device="meta")
"""What the last stage gives the schedule, which may check it."""


class MicroBatch(NamedTuple):
    inputs: tuple[Any, Any]
    targets: Any
    size: int
    real: int
    """Its first so many samples are not repeated ones."""
    share: float
    """Of the whole batch."""


def train(
    mesh: Mesh, trace: Trace, batches: list[MicroBatch], weights: dict[Tensor, Tensor], loss: Callable[..., Tensor]
) -> Tensor:
    """Leaves the gradients on ``weights``' values, and gives every stage the batch's mean loss."""
    group, device = mesh.group, mesh.group.device
    losses: list[Tensor] = []
    # Backward must run outside autocast, and the schedule runs both.
    is_cast, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)

    def forward(index: int, received: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        batch = batches[index]
        with torch.autocast(device.type, dtype, enabled=is_cast, cache_enabled=False):
            results = trace.run(received, batch.inputs, weights)
            if group.rank < group.world_size - 1:
                return results
            output = tree_map_only(Tensor, partial(_real_rows, batch), trace.output_of(results))
            value = loss(output, batch.targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise refusal(
                f"model_parallel.loss must give a tensor of one element, got {getattr(value, 'shape', value)}."
            )
        losses.append(value.detach().reshape(()) * batch.share)
        return ((value.reshape(()) * batch.share).to(_END.dtype),)  # Only its gradient, of 1, is used.

    with torch.autocast(device.type, enabled=False):
        _run(mesh, trace, forward, len(batches), has_backward=True)
    total = torch.stack(losses).sum() if losses else None
    shared: Tensor = group.share("the pipeline's loss", total)[-1] if not group.job.replays else torch.zeros(())
    return shared.to(device)


def infer(mesh: Mesh, trace: Trace, inputs: tuple[Any, Any], device: torch.device) -> Any:
    """In one piece, as nothing is kept for a backward pass."""
    group, results = mesh.group, trace.blank_results(device)

    def forward(_: int, received: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own = trace.run(received, inputs, {})
        if group.rank < group.world_size - 1:
            return own
        results[:] = [each.contiguous() if isinstance(each, Tensor) else each for each in own]
        return (torch.zeros_like(_END, device=device),)

    _run(mesh, trace, forward, 1, has_backward=False)
    for each in results:
        if isinstance(each, Tensor):
            mesh.channel.broadcast(
                each.view(-1).view(torch.uint8), group.world_size - 1, "the pipeline's output"
            ).wait()
    return trace.output_of(results)


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[int, tuple[Tensor, ...]], tuple[Tensor, ...]], is_first: bool) -> None:
        super().__init__()
        self._forward, self._is_first = forward, is_first

    def forward(self, *received: Tensor, number: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in self._forward(int(number), () if self._is_first else received))


def _run(mesh: Mesh, trace: Trace, forward: Callable[..., tuple[Tensor, ...]], count: int, has_backward: bool) -> None:
    """Every worker has the batch, so the schedule passes only its parts' numbers. With all shapes given, torch sends no
    pickled descriptions."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    group, numbers = mesh.group, torch.arange(count, device="cpu")
    is_first = group.rank == 0
    receives, sends = (numbers[:1],) if is_first else trace.receives, trace.sends or (_END,)
    stage = PipelineStage(
        _Stage(forward, is_first), group.rank, group.world_size, group.device, receives, sends, group=mesh.process_group
    )
    kind = Schedule1F1B if count >= group.world_size else ScheduleGPipe
    schedule = kind(stage, count, loss_fn=(lambda output, _: output[0]) if has_backward else None, scale_grads=False)
    schedule.step(*[numbers] * is_first, number=numbers, target=numbers, return_outputs=False)


def _real_rows(batch: MicroBatch, output: Tensor) -> Tensor:
    if batch.real == batch.size:
        return output
    if output.shape[:1] != (batch.size,):
        raise refusal(
            f"The batch does not divide into equal micro-batches, and an output of shape {list(output.shape)} has no "
            "row for each sample. Use drop_last=True, and a batch size that is a multiple of micro_batches."
        )
    return output[: batch.real]
