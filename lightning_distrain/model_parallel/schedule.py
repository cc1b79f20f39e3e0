"""Runs a traced stage under a schedule of ``torch.distributed.pipelining``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_distrain.comm.mesh import Mesh
from lightning_distrain.errors import DistrainError
from lightning_distrain.model_parallel.losses import MicroBatch, SummedLoss, WholeLoss
from lightning_distrain.model_parallel.stages import Trace

_END = torch.empty((), dtype=torch.float32, device="meta")
"""The shape and dtype of the last stage's output, which torch's schedule may check."""


def train(
    mesh: Mesh, trace: Trace, batches: list[MicroBatch], weights: dict[Tensor, Tensor], loss: SummedLoss
) -> Tensor:
    """Run forward and backward, leaving the gradients on the values of ``weights``. Return the loss on every stage."""
    group, device = mesh.group, mesh.group.device
    # Backward must run outside autocast, and the schedule runs both.
    is_cast, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)

    def forward(index: int, received: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        batch = batches[index]
        with torch.autocast(device.type, dtype, enabled=is_cast, cache_enabled=False):
            results = trace.run(received, batch.inputs, weights)
            if group.rank < group.world_size - 1:
                return results
            return (loss.of(index, trace.output_of(results)).to(_END.dtype),)  # Only its gradient, of 1, is used.

    with torch.autocast(device.type, enabled=False):
        _run(mesh, trace, forward, len(batches), has_backward=True, is_interleaved=not isinstance(loss, WholeLoss))
    shared: Tensor = (
        group.all_gather_object("the pipeline's loss", loss.total)[-1] if not group.job.is_detached else torch.zeros(())
    )
    return shared.to(device)


def infer(mesh: Mesh, trace: Trace, inputs: tuple[Any, Any], device: torch.device) -> Any:
    """Run forward and return the output on every stage. The batch stays whole, as nothing is kept for backward."""
    group, results = mesh.group, trace.blank_results(device)

    def forward(_: int, received: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own = trace.run(received, inputs, {})
        if group.rank < group.world_size - 1:
            return own
        results[:] = [each.contiguous() if isinstance(each, Tensor) else each for each in own]
        return (torch.zeros_like(_END, device=device),)

    _run(mesh, trace, forward, 1, has_backward=False, is_interleaved=False)
    for each in results:
        if isinstance(each, Tensor):
            mesh.transport.broadcast(
                each.view(-1).view(torch.uint8), group.world_size - 1, "the pipeline's output"
            ).wait()
    return trace.output_of(results)


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[int, tuple[Tensor, ...]], tuple[Tensor, ...]], is_first: bool) -> None:
        super().__init__()
        self._forward, self._is_first = forward, is_first

    def forward(self, *received: Tensor, number: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in self._forward(int(number), () if self._is_first else received))


def _run(
    mesh: Mesh,
    trace: Trace,
    forward: Callable[..., tuple[Tensor, ...]],
    count: int,
    has_backward: bool,
    is_interleaved: bool,
) -> None:
    """Run this stage under torch's schedule. Every worker has the batch, so only micro-batch numbers are passed."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    group, numbers = mesh.group, torch.arange(count, device="cpu")
    is_first = group.rank == 0
    receives, sends = (numbers[:1],) if is_first else trace.receives, trace.sends or (_END,)
    # With all shapes given, torch sends no pickled descriptions.
    stage = PipelineStage(
        _Stage(forward, is_first), group.rank, group.world_size, group.device, receives, sends, group=mesh.process_group
    )
    kind = Schedule1F1B if is_interleaved and count >= group.world_size else ScheduleGPipe
    schedule = kind(stage, count, loss_fn=(lambda output, _: output[0]) if has_backward else None, scale_grads=False)
    try:
        schedule.step(*[numbers] * is_first, number=numbers, target=numbers, return_outputs=False)
    except RuntimeError as error:
        if isinstance(error.__cause__, DistrainError):  # torch would hide it behind the stage's shapes.
            raise error.__cause__ from None
        raise
