"""Saves and loads our part of the state of a replica's optimizers."""

from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.gradients import saved_state
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.local_sgd import saved_state as saved_local
from lightning_distrain.model_parallel import relayout

if TYPE_CHECKING:
    from lightning_distrain.engine.engine import Replica


class OptimizerStates:
    def __init__(self, replica: "Replica") -> None:
        self._replica = replica
        self._loaded: dict[OptimizerStep, dict[str, Any]] = {}

    @property
    def are_loaded(self) -> bool:
        """But not yet restored."""
        return bool(self._loaded)

    def with_ours(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """The optimizer's entry in a checkpoint. Every worker must call it."""
        return saved | {schema.KEY: self.whole(optimizer)}

    def joined(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """As worker 0 is to store it. Every worker must call it."""
        return checkpoint

    def for_torch(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """What the optimizer itself loads of that entry."""
        return {key: value for key, value in saved.items() if key != schema.KEY}

    def own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Under local steps, it differs between replicas."""
        return {key: part for key, part in type(optimizer).state_dict(optimizer).items() if key != "param_groups"}

    def load_own_state(self, optimizer: Optimizer, own: dict[str, Any]) -> None:
        groups = type(optimizer).state_dict(optimizer)["param_groups"]
        type(optimizer).load_state_dict(optimizer, own | {"param_groups": groups})

    def whole(self, optimizer: Optimizer) -> dict[str, Any]:
        """Every worker must call it."""
        replica, local, update = self._replica, self._replica.local, self._replica.updates[optimizer]
        replica.observer.meter.pause()
        replica.refresh()
        replica.swap_in_averaged()
        if replica.comm.job.is_detached:
            return saved_state.replicated_state(update)
        whole = saved_state.whole_state(update, replica.peers)
        if local is not None and local.is_on:
            whole["local_steps"] = saved_local.save(replica, local, update)
        if replica.loop is not None:
            replica.loop.note_checkpoint()
            whole["step_calls"] = replica.loop.steps
        return whole

    def load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """The rest waits for ``restore_loaded``: in Fabric, the module that names the parameters may come later."""
        schema.check_format(saved)
        update = self._replica.updates[optimizer]
        update.updates, update.skipped = saved["updates"], saved["skipped"]
        self._loaded[update] = saved
        if self._replica.loop is not None:
            self._replica.loop.note_loaded(saved)

    def restore_loaded(self) -> None:
        replica, local = self._replica, self._replica.local
        while self._loaded:
            update, saved = self._loaded.popitem()
            saved = relayout.fitted(saved, update.group, replica.comm)
            if replica.tuning is not None:
                replica.tuning.restore(saved.get("tuned"))
            if local is not None:
                local.follow_counters()
            saved_state.restore(update, saved, replica.config, replica.peers)
            if local is not None:
                saved_local.restore(replica, local, update, saved)
