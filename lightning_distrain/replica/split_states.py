"""Saves and loads an optimizer's state where each worker has a part of it."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.gradients.registry import parameters_of
from lightning_distrain.model_parallel import joining, loading, relayout
from lightning_distrain.model_parallel.shard_spec import like, local_of
from lightning_distrain.replica.optimizer_states import OptimizerStates


class SplitStates(OptimizerStates):
    def with_ours(self, optimizer: Optimizer, saved: dict[str, Any], path: Path | None) -> dict[str, Any]:
        comm, group = self._replica.comm, self._replica.optimizer_steps[optimizer].group
        whole, part = self.whole(optimizer), comm.place.part
        specs = relayout.specs_of(group)
        whole["cuts"] = {
            name: [list(spec.shape), spec.dim, spec.start, spec.counts_on(part)] for name, spec in specs.items()
        }
        ours: dict[str, Any] = {
            key: whole[key] for key in ("format_version", "updates", "skipped", "step_calls") if key in whole
        }
        ours |= {"layout": relayout.signature(comm, specs), "parts": joining.Own({part: whole})}
        return saved | {schema.KEY: ours}

    def joined(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        whole: dict[str, Any] = joining.join(checkpoint, self._replica.comm)
        return whole

    def for_torch(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return loading.part_of_optimizer_state(optimizer, super().for_torch(optimizer, saved))

    def own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        own: dict[str, Any] = joining.mapped(super().own_state(optimizer), lambda each, _: local_of(each), DTensor)
        return own

    def load_own_state(self, optimizer: Optimizer, own: dict[str, Any]) -> None:
        parameters = parameters_of(optimizer)

        def spread(value: Tensor, path: joining.Path) -> Tensor:
            parameter = parameters[path[0]]
            is_shard = isinstance(parameter, DTensor) and value.shape == local_of(parameter).shape
            return like(parameter, value.to(parameter.device, copy=True)) if is_shard else value

        super().load_own_state(optimizer, own | {"state": joining.mapped(own["state"], spread, Tensor)})
