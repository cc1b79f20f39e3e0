"""Captures the state of a hand-written loop, for a checkpoint or for a joiner."""

from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_distrain.checkpoint import base_weights, files, schema, worker_files
from lightning_distrain.checkpoint.base_weights import BaseWeights
from lightning_distrain.checkpoint.compiled_keys import with_keys_of
from lightning_distrain.checkpoint.folder import KEPT_FILES, Folder
from lightning_distrain.checkpoint.registry import Scope
from lightning_distrain.recovery.bookkeeping import copied, group_settings
from lightning_distrain.recovery.loop_progress import Loader, LoopProgress
from lightning_distrain.recovery.manager import RecoveryManager
from lightning_distrain.replica.optimizer_states import OptimizerStates

KEY = "distrain_loop"
_PREFIX = "recovery-step="


class _EndOfPass(NamedTuple):
    loader: Loader
    entries: dict[str, Any] | None
    groups: list[list[dict[str, Any]]]


class LoopCheckpoints:
    """Saves the loop's state. Between two training passes it saves the state from the end of the earlier one,
    so that a resume repeats what the script does after a pass, such as evaluating and stepping a scheduler.
    """

    def __init__(self, recovery: RecoveryManager, states: OptimizerStates, loop: LoopProgress) -> None:
        self._replica, self._recovery, self._states, self._loop = recovery.replica, recovery, states, loop
        self._ended: _EndOfPass | None = None
        self._bases: dict[nn.Module, BaseWeights] = {}

    @property
    def folder(self) -> str:
        return self._recovery.job.recovery.folder or str(Path.cwd())

    def note_base_weights(self) -> None:
        """Record the pretrained weights as the script has loaded them. Checkpoints leave out those that stay so."""
        if self._replica.comm.mesh is None:
            self._bases = {module: BaseWeights(module) for module in self._replica.modules}

    def module_states(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the whole ``state_dict`` of each module, with the base weights that ``saved`` leaves out."""
        parts = zip(self._replica.modules, saved["modules"], saved.get("base_weights") or repeat({}), strict=False)
        return [base_weights.joined(module, with_keys_of(module, state), left_out) for module, state, left_out in parts]

    def note_pass_end(self, loader: Loader | None) -> None:
        """Remember the state at the end of ``loader``'s pass. With None, drop it, because training has continued."""
        entries = None if loader is None else self._entries()
        groups = group_settings(self._replica.optimizer_steps)
        self._ended = None if loader is None else _EndOfPass(loader, entries and copied(entries), groups)

    def save(self) -> str:
        """Write a checkpoint and return its path. Every worker must call it."""
        replica, job = self._replica, self._recovery.job
        folder, name = Folder(self.folder), f"{_PREFIX}{self._loop.steps}.ckpt"

        local_path = None if folder.local is None else folder.local / name

        def prunes() -> bool:
            return job.recovery.folder is not None and job.view.has_quorum

        def write(checkpoint: dict[str, Any]) -> None:
            folder.write(name, checkpoint, replica.comm)
            if prunes():
                folder.keep_latest(_PREFIX)

        def save() -> None:
            state = self.state_dict(Scope.CHECKPOINT, local_path)
            checkpoint = self._states.joined(state | {schema.KEY: self._recovery.saved_state.own_entry()})
            path = folder.url_of(name)
            if files.write_on_first(path, lambda: write(checkpoint), replica.comm, not replica.comm.rank):
                self._recovery.checkpoints.keep_copies(path, (self._loop.steps, 0), KEY)
                if prunes() and folder.local is not None:
                    worker_files.keep_latest_steps(folder.local, _PREFIX, KEPT_FILES)

        job.retry_on_reconfigure(save)
        return folder.url_of(name)

    def rescue(self) -> None:
        """Write a checkpoint after an exception, if the script has called ``restore``, which alone can load it."""
        is_evaluating = self._recovery.data.is_evaluating or not any(each.training for each in self._replica.modules)
        if self._loop.state is not None and (self._recovery.checkpoints.has_trained_weights or not is_evaluating):
            stepped = self._recovery.deferral.bookkeeping.complete_step()
            if stepped and (ended := self._ended) is not None:  # The exception has ended the pass.
                entries = (ended.entries or {}) | stepped
                self._ended = _EndOfPass(ended.loader, entries, group_settings(self._replica.optimizer_steps))
            self._recovery.checkpoints.rescue(self.folder)

    def save_after_pass(self) -> None:
        """Write a checkpoint on worker 0 alone, if a training pass has ended and its weights are still in the model."""
        own, job = self._recovery.checkpoints, self._recovery.job
        if self._replica.comm.mesh is not None or job.is_detached or job.runs.latest != id(self._recovery):
            return
        if self._ended is not None and not job.placement.rank and not job.is_stopping and own.has_trained_weights:
            own.write(self.folder, _PREFIX)

    def _entries(self) -> dict[str, Any] | None:
        if self._loop.state is None:
            return None
        counters = self._recovery.deferral.bookkeeping.counters_at_boundary() if self._loop.running else {}
        return self._loop.state.state_dict() | counters

    def state_dict(self, scope: Scope, path: Path | None = None) -> dict[str, Any]:
        replica, loop, alone, is_for_joiner = (
            self._replica,
            self._loop,
            scope is not Scope.CHECKPOINT,
            scope is Scope.JOINER,
        )
        training = {number: each for number, each in loop.running.items() if loop.is_training(number)}
        ended = None if training else self._ended
        running = training if ended is None else {ended.loader.number: ended.loader}
        optimizers = [each.state_dict() for each in replica.optimizer_steps]
        if not alone:
            optimizers = list(map(partial(self._states.with_ours, path=path), replica.optimizer_steps, optimizers))
        for saved, groups in zip(optimizers, () if ended is None else ended.groups, strict=False):
            saved["param_groups"] = [each | own for each, own in zip(saved["param_groups"], groups, strict=False)]
        loaders = {each.number: each.state_between_passes() for each in loop.loaders}
        loaders |= {number: each.state_in_pass(alone, is_for_joiner) for number, each in running.items()}
        place = {"steps": loop.steps, "loaders": loaders, "running": list(running), "trained": sorted(loop.trained)}
        place |= {"wants_checkpoint": loop.wants_checkpoint} if is_for_joiner else {}
        modules = {module: module.state_dict() for module in replica.modules}
        bases = {} if is_for_joiner else self._bases  # What a joiner has already is left out when it is sent.
        return {
            KEY: {"format_version": schema.FORMAT_VERSION} | place,
            "base_weights": [bases[each].split(state) if each in bases else {} for each, state in modules.items()],
            "modules": list(modules.values()),
            "optimizers": optimizers,
            "entries": self._entries() if ended is None else ended.entries,
            "scaler": None if replica.scaler is None else replica.scaler.state_dict(),
        }
