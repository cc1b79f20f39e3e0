"""The optimizer's step for a split model. The workers of a group clip, skip and step together."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import LBFGS, Adafactor

from lightning_distrain.averaging import consistency
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.config import takes_local_steps
from lightning_distrain.gradients.optimizer_step import OptimizerStep, values_for_norm
from lightning_distrain.gradients.registry import parameters_of
from lightning_distrain.model_parallel.base import Parts, refusal
from lightning_distrain.model_parallel.relayout import specs_of
from lightning_distrain.model_parallel.shard_spec import local_of, spec_of


class SplitOptimizerStep(OptimizerStep):
    def __init__(self, *args: Any, parts: Callable[[], list[Parts]]) -> None:
        super().__init__(*args)
        self.last_norm: float | None = None
        self._parts, self._group = parts, mesh_of(self._comm).group
        self._during_step = ExitStack()

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_due = self.group.is_due
        with self._during_step:
            result = super().step(original, *args, **kwargs)
        if is_due and not self.group.is_deferred:
            self._keep_shared_equal()
        return result

    def gradients(self) -> list[Tensor]:
        return list(map(local_of, super().gradients()))

    @torch.no_grad()
    def norm(self, order: float = 2.0) -> float | None:
        """Return the norm of the whole replica's gradient, or None without one. The whole group must call it."""
        counted = [
            values_for_norm(local)
            for parameter in parameters_of(self.optimizer)
            if parameter.grad is not None and spec_of(parameter).counts_on(self._group.rank)
            if (local := local_of(parameter.grad)).numel()
        ]
        own = float(torch.nn.utils.get_total_norm(counted, order)) if counted else None
        norms = [each for each in self._group.all_gather_object("the norm of the gradient", own) if each is not None]
        return float(torch.tensor(norms, dtype=torch.float64, device="cpu").norm(order)) if norms else None

    @torch.no_grad()
    def clip_norm(self, limit: float | None, order: float = 2.0) -> float | None:
        """Clip the whole replica's gradient to the norm ``limit``, and return its norm before clipping."""
        norm = self.norm(order)
        is_long = norm is not None and limit is not None and math.isfinite(norm) and limit < norm + 1e-6
        if is_long and (gradients := self.gradients()):
            torch._foreach_mul_(gradients, (limit or 0.0) / ((norm or 0.0) + 1e-6))
        return norm

    @torch.no_grad()
    def clip_values(self, limit: float) -> None:
        for gradient in self.gradients():
            gradient.clamp_(-limit, limit)

    def check_optimizer(self) -> None:
        if isinstance(self.optimizer, LBFGS):
            raise refusal("LBFGS works on all parameters as one vector, so it does not work with a split model.")
        if isinstance(self.optimizer, Adafactor) and self._comm.layout.kind != "pipeline":
            raise refusal("torch's Adafactor does not work on sharded or tensor-parallel parameters.")
        super().check_optimizer()

    def _clip(self, gradients: list[Tensor]) -> bool:
        for parts in self._parts():
            parts.rest()
        self.last_norm = self.clip_norm(self._config.max_grad_norm)
        if self.last_norm is None or not math.isfinite(self.last_norm):
            return False
        for parameter in parameters_of(self.optimizer):
            if spec_of(parameter).is_foreign:
                parameter.grad = None
        # An optimizer may take split and whole parameters in one call.
        self._during_step.enter_context(implicit_replication())
        return True

    @torch.no_grad()
    def _keep_shared_equal(self) -> None:
        """Broadcast unsplit weights, which compression or local steps make differ in a group. Otherwise check them."""
        is_exact = self.group.averager.compressor is None and not takes_local_steps(self._config)
        is_check_due = self.did_update and (self.updates == 1 or self.updates % consistency.DRIFT_CHECK_INTERVAL == 0)
        if is_exact and not is_check_due:
            return
        specs = specs_of(self.group)
        shared = {
            name: each for name, each in self.group.parameters.items() if each.requires_grad and specs[name].is_shared
        }
        on_all = {name: each for name, each in shared.items() if specs[name].holders is None}
        if is_exact:
            consistency.check_drift(self._group, on_all, self.updates)
            return
        label = "the broadcast of weights that are not split"
        consistency.broadcast_tensors(self._group, label, list(on_all.values()), source=0)
        for name in (name for name in shared if name not in on_all):
            tied = shared[name].new_empty(specs[name].shape) if specs[name].is_foreign else shared[name]
            consistency.broadcast_tensors(self._group, label, [tied], specs[name].source)
