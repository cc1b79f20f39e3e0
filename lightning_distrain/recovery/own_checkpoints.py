"""Checkpoints that one worker writes from its own state: each host's copy, and a failing worker's last one.

They lack only what the other workers have not shared: their compression residuals, and under local steps their changes.
Batches whose gradients were not exchanged yet are trained on again after a resume.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_distrain.checkpoint import schema
from lightning_distrain.checkpoint.folder import Folder
from lightning_distrain.checkpoint.newest import WRITTEN_ALONE, progress_of
from lightning_distrain.checkpoint.registry import Scope, StateRegistry
from lightning_distrain.log import log
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.replica.replica import Replica

_PROBED_VALUES = 8


class OwnCheckpoints:
    def __init__(self, replica: Replica, job: ElasticJob, saved_state: StateRegistry) -> None:
        self._replica, self._job, self._saved_state = replica, job, saved_state
        self._copied: object = None
        self._probe: Tensor | None = None

    @property
    def has_trained_weights(self) -> bool:
        """Whether the weights are those of ``note_weights``, and not others, such as an average to evaluate."""
        return self._replica.steps_alone or self._probe is None or torch.equal(self._probe, self._probed())

    def note_weights(self) -> None:
        if self._replica.comm.mesh is None:
            self._probe = self._probed()

    def keep_copies(self, path: object, progress: object, key: str, own: dict[str, Any] | None = None) -> None:
        """After worker 0 has written a checkpoint, give each host's ``resume_folder`` one of that ``progress`` too.

        Every worker must call it. ``own`` is the front end's state, if it has been taken already. None of it is sent.
        """
        comm, job = self._replica.comm, self._job
        if job.recovery.folder is None or comm.mesh is not None or job.is_detached:
            return
        folder, name = Folder(job.recovery.folder), None
        if comm.rank == 0:
            name = folder.name_of(path) or self._copy(folder, progress, own)
        name = comm.all_gather_object("the copies of a checkpoint", name)[0]
        if job.speaks_for_host and comm.rank and not _has(folder, name, key, progress):
            self._copy(folder, progress, own)

    def rescue(self, url: str) -> None:
        """Write a checkpoint on worker 0 after an exception, in case the same one ends every worker in turn."""
        job = self._job
        is_first = job.connected and not job.is_detached and job.placement.rank == 0
        is_due = is_first and self._replica.job_step and not job.is_stopping and self._replica.comm.mesh is None
        if is_due and (path := self.write(url, "failure-step=")):
            log.warning(f"The state before this worker's error is in the checkpoint {path}")

    def write(self, url: str, prefix: str, own: dict[str, Any] | None = None) -> str | None:
        """Write a checkpoint and return its path. On an error, log it and return None, so that the caller goes on."""
        folder, name, registry = Folder(url), f"{prefix}{int(self._job.progress)}.ckpt", self._saved_state
        try:
            with self._job.alone():
                ours = (
                    registry.state_dict(Scope.ALONE) if own is None else {schema.KEY: registry.own_entry(Scope.ALONE)}
                )
                folder.write(name, (own or {}) | ours | {WRITTEN_ALONE: True}, None)
            if self._job.recovery.folder is not None:
                folder.keep_latest(prefix)
        except Exception as error:
            log.warning(f"Could not write the checkpoint {folder.url_of(name)}: {type(error).__name__}: {error}")
            return None
        return folder.url_of(name)

    def _copy(self, folder: Folder, progress: object, own: dict[str, Any] | None) -> str | None:
        prefix = f"host{self._job.founding.host_id}-step="
        if progress != self._copied and self.write(folder.url, prefix, own):
            self._copied = progress
        return f"{prefix}{int(self._job.progress)}.ckpt" if progress == self._copied else None

    def _probed(self) -> Tensor:
        trained = (each for group in self._replica.groups for each in group.parameters.values() if each.requires_grad)
        return next(trained, torch.empty(0)).detach().flatten()[:_PROBED_VALUES].clone()


def _has(folder: Folder, name: str | None, key: str, progress: object) -> bool:
    """Return whether this host sees worker 0's file, which means that the folder is shared."""
    try:
        return name is not None and progress_of(folder.peek(name), key) == progress
    except Exception:
        return False
