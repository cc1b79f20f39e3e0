"""``SplitEngine``: the order of a step when a group of workers holds one replica together."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine.engine import Engine
from lightning_distrain.engine.split_observer import SplitObserver
from lightning_distrain.errors import ReplicaError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.hooks import after_this_backward
from lightning_distrain.model_parallel.base import refusal
from lightning_distrain.model_parallel.shard_spec import Piece
from lightning_distrain.replica.split_replica import SplitReplica
from lightning_distrain.replica.split_states import SplitStates


def engine_for(config: DistributedConfig, comm: Communicator, *args: Any, **kwargs: Any) -> Engine:
    return (Engine if comm.mesh is None else SplitEngine)(config, comm, *args, **kwargs)


class SplitEngine(Engine):
    """An engine whose group of workers counts as one worker to its peers, weighted by the group's whole batch."""

    replica: SplitReplica
    _replica_class, _observer_class, _states_class = SplitReplica, SplitObserver, SplitStates

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group, self._has_loss = self.replica.mesh.group, True
        self._arrived: set[Tensor] = set()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        for parts in self.replica.parts:
            parts.adopt(optimizer)
        super().add_optimizer(optimizer)

    def start(self) -> None:
        if not self.has_started:
            if self.replica.scaler is not None and self.replica.scaler.is_enabled():
                raise refusal("A split model does not work with a GradScaler (16-mixed). Use bf16-mixed.")
            self.replica.check_optimizers()
        super().start()

    def backward(self, run: Callable[[], None], gain: float = 1.0, has_loss: bool = True) -> bool:
        self._has_loss = has_loss
        try:
            with self.replica.mesh.explaining_losses("a backward pass"):
                return super().backward(run, gain, has_loss)
        finally:
            self._has_loss = True

    def _begin(self, weight: float | None, gain: float = 1.0) -> None:
        self.start()
        reports = self._group.all_gather_object(
            "the start of a backward pass", (weight, weight is not None and self._has_loss)
        )
        if len({has_pass for _, has_pass in reports}) > 1:
            raise ReplicaError(
                f"Only some of the workers {list(self._group.ranks)} run a backward pass, but they hold one replica "
                "together. To leave a batch out, run it with set_batch_weight(0)."
            )
        weights = [each or 0.0 for each, _ in reports[:: self.comm.layout.batch_sharers]]
        for parts in self.replica.parts:
            parts.begin_backward(0.0 if self.data.weights.is_stand_in else (weight or 0.0) / (sum(weights) or 1.0))
        for piece in self.replica.registry.pieces.values():
            if isinstance(piece, Piece):
                piece.follow()
        self._arrived.clear()
        super()._begin(None if weight is None else sum(weights), gain)

    def _is_without_data(self) -> bool:
        """Return whether the pass has no real samples. Under sharding it also has the other workers' samples."""
        return self.comm.layout.kind != "sharded" and self.data.weights.is_stand_in

    def _take_gradient(self, parameter: Tensor) -> None:
        self._arrived.add(parameter)
        for parts in self.replica.parts:
            parts.note_gradient(parameter)
        super()._take_gradient(parameter)

    def _finish(self, demanded: Collection[GradientGroup] = ()) -> bool:
        # Converting a module, even to its current device, removes a DTensor's hooks.
        for parameter in self.replica.registry.pieces:
            if parameter.grad is not None and parameter not in self._arrived:
                self._take_gradient(parameter)
        for parts in self.replica.parts:
            parts.end_backward()
        reports = self._group.all_gather_object(
            "the end of a backward pass", (self.replica.group_buffers.newly_changed(), self.data.weights.share)
        )
        source = next((rank for rank, (_, weight) in enumerate(reports) if weight), 0)
        self.replica.group_buffers.synchronise([changed for changed, _ in reports], source)
        return super()._finish(demanded)

    def _finish_from_hook(self) -> None:
        """Finish the exchange after ``fully_shard``'s own callback, which sends the last gradients."""
        after_this_backward(super()._finish_from_hook)
