"""``SplitReplica``: this worker's part of a model that is split over a group of workers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_distrain.averaging import consistency
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.config import DistributedConfig
from lightning_distrain.gradients.buffers import Buffers
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.registry import ParameterRegistry, parameters_of
from lightning_distrain.model_parallel.base import Parts, refusal
from lightning_distrain.model_parallel.optimizer_step import SplitOptimizerStep
from lightning_distrain.model_parallel.shard_spec import piece_of
from lightning_distrain.model_parallel.splitting import parts_of, split
from lightning_distrain.replica.replica import Replica


def share_parts(comm: Communicator, parts: Parts) -> None:
    """Give every replica the first replica's parameters and buffers."""
    parts.rest()
    tensors = [*map(piece_of, parts.named.values()), *(each for each in parts.module.buffers() if not each.is_sparse)]
    consistency.make_equal(mesh_of(comm).peers, tensors)


class PieceRegistry(ParameterRegistry):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.pieces: dict[Tensor, Tensor] = {}

    def _parameters_in(self, module: nn.Module) -> dict[str, Any]:
        parts = parts_of(module)
        assert parts is not None
        return parts.named

    def _exchanged_for(self, parameter: Tensor) -> Tensor:
        if parameter not in self.pieces:
            self.pieces[parameter] = piece_of(parameter)
        return self.pieces[parameter]


class SplitReplica(Replica):
    """One part of a split model. It averages with its peers, which hold the same part of the other replicas."""

    registry: PieceRegistry
    _registry_class = PieceRegistry

    def __init__(self, config: DistributedConfig, comm: Communicator, *args: Any) -> None:
        self.mesh = mesh_of(comm)
        self.group_buffers = Buffers(self.mesh.group)
        super().__init__(config, comm, *args)

    @property
    def peers(self) -> Communicator:
        return self.mesh.peers

    @property
    def parts(self) -> list[Parts]:
        return list(filter(None, map(parts_of, self.modules)))

    def add_module(self, module: nn.Module) -> None:
        parts = split(module, self.comm, self.config.model_parallel)
        for optimizer in self.optimizer_steps:
            parts.adopt(optimizer)
        super().add_module(module)

    def check_optimizers(self) -> None:
        known = {each for parts in self.parts for each in parts.named.values()}
        for optimizer in self.optimizer_steps if self.comm.layout.kind != "tensor" else ():
            if not known.issuperset(parameters_of(optimizer)):
                raise refusal(
                    f"{type(optimizer).__name__} has a parameter that is in no model that was set up, so nothing "
                    "would sum its gradient inside a group. Make it part of the model."
                )

    def _make_equal(self, module: nn.Module) -> None:
        parts = parts_of(module)
        assert parts is not None
        share_parts(self.comm, parts)

    def _check_model(self, module: nn.Module) -> None:
        """Do nothing, because the models were compared before the split."""

    def _watch_modules(self) -> None:
        super()._watch_modules()
        # Only under sharding do a group's workers see different samples.
        self.group_buffers.watch(self.modules if self.comm.layout.kind == "sharded" else [])

    def _new_step(self, group: GradientGroup, average: Callable[[GradientGroup], None]) -> OptimizerStep:
        return SplitOptimizerStep(group, self.config, self.comm, average, self.snapshot, parts=lambda: self.parts)
