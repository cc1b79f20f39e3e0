"""Saves and loads our part of the state of a replica's optimizers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.gradients import saved_state, saved_window
from lightning_distrain.gradients.optimizer_step import OptimizerStep
from lightning_distrain.model_parallel import relayout
from lightning_distrain.replica import local_state
from lightning_distrain.replica.replica import Replica


class OptimizerStates:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.on_save: Callable[[], dict[str, Any]] = dict
        """Called when an optimizer is saved with all workers' state. Returns more entries to save."""
        self.is_in_pass: Callable[[], bool] = lambda: False
        """Returns whether a loop over one of our loaders is under way."""
        self._window_to_load: set[str] = set()
        """The names of the parameters for whose ``.grad`` a load that waits for ``refresh`` has gradients."""
        self.on_load: Callable[[dict[str, Any]], None] = lambda _: None
        self.restore_tuned: Callable[[dict[str, Any] | None], None] = lambda _: None

    def with_ours(self, optimizer: Optimizer, saved: dict[str, Any], path: Path | None) -> dict[str, Any]:
        """Return ``saved`` with our state added. Every worker must call it, with the checkpoint's path if known."""
        return saved | {schema.KEY: self.whole(optimizer, path)}

    def joined(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with a split model's parts joined on worker 0. Every worker must call it."""
        return checkpoint

    def for_torch(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the part of a checkpoint's entry that the optimizer itself loads."""
        return {key: value for key, value in saved.items() if key != schema.KEY}

    def own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state without its parameter groups. Under local steps it differs by replica."""
        return {key: part for key, part in type(optimizer).state_dict(optimizer).items() if key != "param_groups"}

    def load_own_state(self, optimizer: Optimizer, own: dict[str, Any]) -> None:
        groups = type(optimizer).state_dict(optimizer)["param_groups"]
        type(optimizer).load_state_dict(optimizer, own | {"param_groups": groups})

    def whole(self, optimizer: Optimizer, path: Path | None = None) -> dict[str, Any]:
        """Return our state for the optimizer, with all workers' parts on worker 0. Every worker must call it."""
        replica, local, update = self._replica, self._replica.local, self._replica.optimizer_steps[optimizer]
        replica.comm.instruments.stopwatch.pause()
        replica.refresh()
        replica.swap_in_averaged()
        if replica.comm.job.is_detached:
            return saved_state.replicated_state(update)
        whole = saved_state.whole_state(update, replica.peers, replica.steps_alone, self.is_in_pass())
        if local is not None and local.is_on:
            whole["local_steps"] = local_state.save(replica, local, update, self.own_state(optimizer), path)
        return whole | self.on_save()

    def load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Load the counters now, and the rest at the next ``refresh``. In Fabric, the module may be set up later."""
        schema.check_format(saved)
        update = self._replica.optimizer_steps[optimizer]
        update.updates, update.skipped = saved["updates"], saved["skipped"]
        self._replica.pending_loads[update] = partial(self._restore, update, saved)
        self._window_to_load |= saved_window.names_in(saved)
        self.on_load(saved)

    def show_loaded_gradients(self) -> None:
        """Finish a load with gradients for ``.grad`` once their modules are set up, so that ``zero_grad`` sees them."""
        if self._window_to_load and self._replica.registry.has_modules_of(self._window_to_load):
            self._replica.refresh()

    def _restore(self, update: OptimizerStep, saved: dict[str, Any]) -> None:
        replica, local = self._replica, self._replica.local
        self._window_to_load = set()
        saved = relayout.fitted(saved, update.group, replica.comm)
        self.restore_tuned(saved.get("tuned"))
        if local is not None:
            local.follow_counters()
        saved_state.restore(update, saved, replica.config, replica.peers)
        if local is not None:
            local_state.restore(replica, local, update, saved, self.load_own_state)
