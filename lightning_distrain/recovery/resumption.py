"""Finds the checkpoint that a hand-written loop resumes from."""

from pathlib import Path
from typing import Any

from lightning_distrain.checkpoint import files, schema
from lightning_distrain.checkpoint.folder import Folder
from lightning_distrain.checkpoint.newest import newest_checkpoint
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.errors import CheckpointError
from lightning_distrain.recovery.loop_checkpoints import KEY


class Resumption:
    """It first looks before any loader is set up, because a loader's length follows from the checkpoint's plan."""

    def __init__(self, data: TrainingData, folder: str | None) -> None:
        self._data, self._folder = data, folder
        self._files: dict[str, Any] = {}
        self._newest: Path | None = None
        self.steps: int | None = None
        """The steps of the newest checkpoint."""
        self._search()

    def take(self) -> Path | None:
        """Return the checkpoint, once. The script may have fetched one since the workers started."""
        data, workers = self._data, self._data.plan.workers
        if self._folder is not None:
            has_changed = Folder(self._folder).checkpoints() != self._files
            if any(data.comm.all_gather_object("the search for a checkpoint", has_changed)):
                self._search()
        if data.plan.workers != workers and data.readers:
            raise CheckpointError(
                f"{self._newest} is from a run on {data.plan.workers} workers, whose global batch the loaders would "
                "have to keep. Put it in recovery.resume_folder before the workers are launched.",
                on_all_workers=True,
            )
        newest, self._newest, self._folder = self._newest, None, None
        return newest

    def _search(self) -> None:
        if self._folder is not None:
            self._files = Folder(self._folder).checkpoints()
            self._newest = newest_checkpoint(self._data.comm, self._folder, KEY)
        saved = files.load(self._newest, mmap=True) if self._newest else None
        self.steps = None if saved is None else saved[KEY]["steps"]
        self._data.plan.agree_on(saved and saved[schema.KEY].get("plan"), self._data.accumulation)
