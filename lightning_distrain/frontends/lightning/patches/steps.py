"""Runs the Trainer's step on a worker that has no loss, or no batch of its own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.patches.extra_batches import ExtraBatches
from lightning_distrain.frontends.lightning.patches.feed import TrainingFeed
from lightning_distrain.frontends.lightning.patches.names import patch


class Steps:
    def __init__(self, trainer: Any, engine: Engine, feed: TrainingFeed, undo: ExitStack) -> None:
        self.has_no_loss = False
        recovery = engine.recovery
        self.extra_batches = None if recovery is None else ExtraBatches(trainer, engine, recovery.deferral, feed, undo)
        self._trainer, self._engine = trainer, engine
        self._has_common_steps = not engine.replica.is_asynchronous
        self._last_output: Any = None
        self._automatic = trainer.fit_loop.epoch_loop.automatic_optimization
        # Hooks must not get the zero of `no_loss` as the step's output.
        patch(undo, self._automatic, "run", self._run)
        # Hooks that read `.grad` would fail on a worker that had no batch.
        for name in ("post_backward", "_after_closure"):
            patch(undo, trainer.precision_plugin, name, self._run_gradient_hooks)

    @property
    def is_passed_over(self) -> bool:
        """Whether to skip an asynchronous stand-in batch. It does run if no earlier output can be given to hooks."""
        return self._last_output is not None and self._engine.data.weights.is_stand_in

    def no_loss(self) -> Tensor:
        """Return a zero to replace a loss of None, so that this worker still joins the gradient exchange."""
        self.has_no_loss = True
        return torch.zeros((), device=self._engine.comm.device)

    def _run(self, original: Callable[..., Any], *args: Any) -> Any:
        run = partial(self._run_once, original)
        if self.extra_batches is None:
            return run(*args)
        return self.extra_batches.run_whole_steps(self._automatic.optim_progress, run, *args)

    def _run_once(self, original: Callable[..., Any], *args: Any) -> Any:
        try:
            is_passed_over, output = self.is_passed_over, original(*args)
            output = self._last_output if is_passed_over else {} if self.has_no_loss else output
            self._last_output = None if self._has_common_steps else output
            return output
        finally:
            self.has_no_loss = False

    def _run_gradient_hooks(self, original: Callable[..., Any], first: Any, *rest: Any) -> Any:
        """Run the gradient hooks. For a stand-in batch under local steps, give them zeros; if asynchronous, skip."""
        if not (self._engine.replica.steps_alone and self._engine.data.weights.is_stand_in):
            return original(first, *rest)
        if not self._has_common_steps:
            return first
        parameters = self._trainer.lightning_module.parameters()
        empty = [each for each in parameters if each.requires_grad and each.grad is None]
        for parameter in empty:
            parameter.grad = torch.zeros_like(parameter)
        try:
            return original(first, *rest)
        finally:
            for parameter in empty:
                parameter.grad = None
