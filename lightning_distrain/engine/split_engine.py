"""``SplitReplica``: this worker's part of a replica, kept in step with its group and with its peers."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.averaging import consistency
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine.engine import Replica
from lightning_distrain.engine.split_observer import SplitObserver
from lightning_distrain.errors import ReplicaError
from lightning_distrain.gradients.buffers import Buffers
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.hooks import after_this_backward
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.gradients.registry import ParameterRegistry, parameters_of
from lightning_distrain.model_parallel.base import Parts, refusal
from lightning_distrain.model_parallel.optimizer_step import SplitOptimizerStep
from lightning_distrain.model_parallel.shard_spec import Piece, piece_of
from lightning_distrain.model_parallel.splitting import parts_of, split
from lightning_distrain.replica.split_states import SplitStates


def replica_for(config: DistributedConfig, comm: Communicator, *args: Any, **kwargs: Any) -> Replica:
    return (Replica if comm.mesh is None else SplitReplica)(config, comm, *args, **kwargs)


def share_parts(comm: Communicator, parts: Parts) -> None:
    """Gives every replica the values of the first."""
    parts.rest()
    tensors = [*map(piece_of, parts.named.values()), *(each for each in parts.module.buffers() if not each.is_sparse)]
    consistency.make_equal(mesh_of(comm).peers, tensors)


class _PieceRegistry(ParameterRegistry):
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
    """Towards its peers, a group counts as one worker, whose weight is that of the group's whole batch."""

    _registry: _PieceRegistry
    _registry_class, _observer_class, _states_class = _PieceRegistry, SplitObserver, SplitStates

    def __init__(self, config: DistributedConfig, comm: Communicator, *args: Any, **kwargs: Any) -> None:
        self._mesh, self.group, self._has_loss = mesh_of(comm), mesh_of(comm).group, True
        self._group_buffers = Buffers(self.group)
        self._arrived: set[Tensor] = set()
        super().__init__(config, comm, *args, **kwargs)

    @property
    def peers(self) -> Communicator:
        return self._mesh.peers

    @property
    def parts(self) -> list[Parts]:
        return list(filter(None, map(parts_of, self.modules)))

    def add_module(self, module: nn.Module) -> None:
        parts = split(module, self.comm, self.config.model_parallel)
        for optimizer in self.updates:
            parts.adopt(optimizer)
        super().add_module(module)
        self._watch_buffers()

    def remove_module(self, module: nn.Module) -> None:
        super().remove_module(module)
        self._watch_buffers()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        for parts in self.parts:
            parts.adopt(optimizer)
        super().add_optimizer(optimizer)

    def start(self) -> None:
        if not self.has_started:
            if self.scaler is not None and self.scaler.is_enabled():
                raise refusal("A split model does not work with a GradScaler (16-mixed). Use bf16-mixed.")
            self._check_optimizers()
        super().start()

    def _make_equal(self, module: nn.Module) -> None:
        parts = parts_of(module)
        assert parts is not None
        share_parts(self.comm, parts)

    def _check_model(self, module: nn.Module) -> None:
        """That was done before the split."""

    def _new_update(self, group: GradientGroup) -> OptimizerStep:
        return SplitOptimizerStep(group, self)

    def _watch_buffers(self) -> None:
        """Only under sharding do a group's workers see different samples."""
        self._group_buffers.watch(self.modules if self.comm.layout.kind == "sharded" else [])

    def _check_optimizers(self) -> None:
        known = {each for parts in self.parts for each in parts.named.values()}
        for optimizer in self.updates if self.comm.layout.kind != "tensor" else ():
            if not known.issuperset(parameters_of(optimizer)):
                raise refusal(
                    f"{type(optimizer).__name__} has a parameter that is in no model that was set up, so nothing "
                    "would sum its gradient inside a group. Make it part of the model."
                )

    def backward(self, run: Callable[[], None], gain: float = 1.0, has_loss: bool = True) -> bool:
        self._has_loss = has_loss
        try:
            with self._mesh.explaining_losses("a backward pass"):
                return super().backward(run, gain, has_loss)
        finally:
            self._has_loss = True

    def _begin(self, weight: float | None, gain: float = 1.0) -> None:
        self.start()
        reports = self.group.all_gather_object(
            "the start of a backward pass", (weight, weight is not None and self._has_loss)
        )
        if len({has_pass for _, has_pass in reports}) > 1:
            raise ReplicaError(
                f"Only some of the workers {list(self.group.ranks)} run a backward pass, but they hold one replica "
                "together. To leave a batch out, run it with set_batch_weight(0)."
            )
        weights = [each or 0.0 for each, _ in reports[:: self.comm.layout.batch_sharers]]
        for parts in self.parts:
            parts.begin_backward(0.0 if self.weights.is_stand_in else (weight or 0.0) / (sum(weights) or 1.0))
        for piece in self._registry.pieces.values():
            if isinstance(piece, Piece):
                piece.follow()
        self._arrived.clear()
        super()._begin(None if weight is None else sum(weights), gain)

    def _is_without_data(self) -> bool:
        """Under sharding, the gradient also has the samples of the group's other workers."""
        return self.comm.layout.kind != "sharded" and self.weights.is_stand_in

    def _take_gradient(self, parameter: Tensor) -> None:
        self._arrived.add(parameter)
        for parts in self.parts:
            parts.note_gradient(parameter)
        super()._take_gradient(parameter)

    def _finish(self, demanded: Collection[GradientGroup] = ()) -> bool:
        # Converting a module, even to the device that it is on, takes a DTensor's hooks away.
        for parameter in self._registry.pieces:
            if parameter.grad is not None and parameter not in self._arrived:
                self._take_gradient(parameter)
        for parts in self.parts:
            parts.end_backward()
        reports = self.group.all_gather_object(
            "the end of a backward pass", (self._group_buffers.newly_changed(), self.weights.share)
        )
        source = next((rank for rank, (_, weight) in enumerate(reports) if weight), 0)
        self._group_buffers.synchronise([changed for changed, _ in reports], source)
        return super()._finish(demanded)

    def _finish_from_hook(self) -> None:
        """Behind ``fully_shard``'s own callback, which sends the last gradients."""
        after_this_backward(super()._finish_from_hook)
