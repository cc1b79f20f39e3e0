"""What happens around a forward pass of a module that has been set up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_distrain.engine.engine import Replica
from lightning_distrain.gradients.hooks import inside_backward
from lightning_distrain.model_parallel.splitting import pipeline_of


def run_forward(
    replica: Replica, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # A compiled graph needs none of this: its backward is one node, which the parameters' own hooks see.
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        _before_inference(replica, module)
        with replica.random.forward():
            return forward(*args, **kwargs)
    _before_forward(replica, (args, kwargs))
    with replica.random.forward():
        output = forward(*args, **kwargs)
    replica.after_forward(output)
    return output


def run_pipeline(replica: Replica, inputs: Any, targets: Any) -> Tensor:
    parts = pipeline_of(replica.modules)
    loss: Tensor = run_forward(replica, parts.module, parts.loss, (inputs, targets), {})
    return loss


def prepare_for_training(replica: Replica) -> None:
    """Put the model in the state that a training step starts from, and remember its buffers."""
    replica.swap_out_averaged()
    if replica.has_started:
        replica.refresh()  # A new parameter gets worker 0's values before it is used.
    replica.snapshot.before_forward()


def _before_forward(replica: Replica, inputs: object) -> None:
    if inside_backward():
        return
    replica.recover()
    if not replica.is_evaluating:
        if replica.loop is not None:
            replica.loop.before_forward()
        prepare_for_training(replica)
    replica.observer.note_forward()
    replica.weights.note_input(inputs)
    replica.reducer.saw_forward = True


def _before_inference(replica: Replica, module: nn.Module) -> None:
    """A forward pass without gradients is evaluation, unless it is a teacher's or the model is in training mode."""
    if module.training:
        replica.snapshot.before_forward()
    elif replica.trains(module):
        replica.observer.meter.pause()
