"""Prepares a worker's process for training, once it has joined its job."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_distrain.comm import in_step
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine import parameter_watch
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends import metrics
from lightning_distrain.gradients import stock_wrappers
from lightning_distrain.membership.job import Job
from lightning_distrain.rng.worker_random import agree_on_seeds


def prepare(comm: Communicator, config: DistributedConfig) -> None:
    """Agree on seeds, and patch other libraries until the job ends. Every worker must call it."""
    from torch._dynamo.eval_frame import OptimizedModule  # Slow to import, but every optimizer imports it anyway.

    agree_on_seeds(comm)
    patches = comm.job.patches
    # A metric outside any module cannot be found, and would wait without our deadline and checks.
    patches.add(Metric, "_sync_dist", partial(metrics.sync_other_metric, comm))
    # A loss that the script divides by a count of all workers must not be weighted again.
    patches.add(ProcessGroup, "allreduce", partial(in_step.watch_all_reduce, comm))
    patches.add(ProcessGroup, "allgather", partial(in_step.watch_all_gather, comm))
    # Random generators cannot be switched inside a compiled graph.
    patches.add(OptimizedModule, "__call__", _call_compiled)
    # In the class, because Lightning's wrappers of an optimizer inherit the method and would bypass the object's own.
    patches.add(Optimizer, "add_param_group", parameter_watch.add_param_group)
    stock_wrappers.refuse_later_ones(patches)
    if comm.device.type != "cpu":
        # Run backward in the calling thread, as on a CPU. In autograd's own, an exchange would wait while the main
        # thread is inside C++ and can run no signal handler.
        was_enabled = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
        comm.job.end_callbacks.append(partial(torch.autograd.set_multithreading_enabled, was_enabled))
    if config.sync_strategy == "asynchronous":
        # A worker serves the others until they end, unless it has failed. An exit handler cannot see the status.
        patches.add(sys, "exit", partial(_exit, comm.job))


def check_progress_at_end(engine: Engine) -> None:
    """Make the job fail at its end if a hand-written loop was still skipping its steps when it finished."""
    check = weakref.WeakMethod(engine.replica.check_progress)
    engine.comm.job.end_callbacks.append(lambda: (check() or (lambda: None))())


def _call_compiled(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled module on this worker's random generators, if it is being trained."""
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    inner: Any = module._orig_mod
    owners = (inner, inner._modules.get("_forward_module"), vars(inner).get("forward"))
    engine = next(filter(None, (getattr(each, "__dict__", {}).get("_engine") for each in owners)), None)
    if engine is None:
        return original(module, *args, **kwargs)
    with engine.data.random.forward():
        return original(module, *args, **kwargs)


def _exit(job: Job, original: Callable[[Any], None], status: Any = None) -> None:
    job.is_exiting_with_error = status not in (None, 0)
    original(status)
