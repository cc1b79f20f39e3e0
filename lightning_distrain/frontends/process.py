"""Prepares a worker's process for training, once it has joined its job."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.in_step import watch_torch_collectives
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.metrics import route_other_metrics
from lightning_distrain.patching import replace_on_class
from lightning_distrain.rng.worker_random import agree_on_seeds


def prepare(comm: Communicator) -> None:
    """Agree on seeds, and patch torch and torchmetrics until the job ends. Every worker must call it."""
    agree_on_seeds(comm)
    route_other_metrics(comm)
    watch_torch_collectives(comm)
    _watch_compiled_modules(comm)


def check_progress_at_end(engine: Engine) -> None:
    """Make the job fail at its end if a hand-written loop was still skipping its steps when it finished."""
    check = weakref.WeakMethod(engine.replica.check_progress)
    engine.comm.job.end_callbacks.append(lambda: (check() or (lambda: None))())


def _watch_compiled_modules(comm: Communicator) -> None:
    """Switch to this worker's random generators around a compiled module, as that cannot be done inside its graph."""
    from torch._dynamo.eval_frame import OptimizedModule  # Slow to import, but every optimizer imports it anyway.

    def call(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        inner: Any = module._orig_mod
        owners = (inner, inner._modules.get("_forward_module"), vars(inner).get("forward"))
        engine = next(filter(None, (getattr(each, "__dict__", {}).get("_engine") for each in owners)), None)
        if engine is None:
            return original(module, *args, **kwargs)
        with engine.data.random.forward():
            return original(module, *args, **kwargs)

    if OptimizedModule not in comm.job.patches:
        comm.job.patches[OptimizedModule] = replace_on_class(OptimizedModule, "__call__", call)
