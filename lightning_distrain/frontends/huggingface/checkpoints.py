"""Our file in a Hugging Face checkpoint's folder. It has each worker's residuals, local steps and place in the data."""

import io
from pathlib import Path
from typing import Any

import torch

from lightning_distrain.checkpoint import files, schema
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import CheckpointError
from lightning_distrain.frontends.huggingface.training_loader import TrainingLoader
from lightning_distrain.log import log

FILE_NAME = "distrain.pt"
_PATIENCE_SECONDS = 5.0


def all_come(engine: Engine, purpose: str, may_be_alone: bool) -> bool:
    """Return whether all workers make this call at this step. Scripts often save on the main process alone."""
    replica, patience = engine.replica, engine.config.timeouts.collective / 2
    if may_be_alone:
        period = (replica.in_force.sync_frequency or 1) * engine.observer.meter.recent_step.seconds
        patience = min(_PATIENCE_SECONDS + 2 * period, patience)
    return engine.comm.job.all_come(f"{engine.data.keys.prefix}/{purpose}/{replica.job_step}", patience)


def save_alone(engine: Engine, folder: Path) -> None:
    """Remove an earlier checkpoint's file, which would not belong to the new weights."""
    (folder / FILE_NAME).unlink(missing_ok=True)
    if not engine.comm.rank:
        log.warning(
            f"Not all workers have called save_state within {_PATIENCE_SECONDS:g} s, so {folder} has no {FILE_NAME}. "
            "To save at once and resume exactly, call it on all of them."
        )


def save(engine: Engine, loaders: list[TrainingLoader], folder: Path, on_each_host: bool) -> None:
    """Write our file. Every worker must call it."""
    comm, path = engine.comm, folder / FILE_NAME

    def write() -> None:
        state = engine.saved_state.own_entry() | {
            "optimizers": [engine.states.whole(each) for each in engine.replica.optimizer_steps],
            "loaders": [each.state_dict() for each in loaders],
        }
        files.write_on_first(path, lambda: files.replace_file(state, path, comm), comm, is_first=not comm.rank)
        if on_each_host and comm.job.placement.spans_hosts:
            torch.save(state, buffer := io.BytesIO())
            content = comm.broadcast_bytes("the copies of a checkpoint", buffer.getvalue(), source=0)
            if comm.rank and comm.job.speaks_for_host:
                files.replace_file(files.load(io.BytesIO(content)), path, comm)

    comm.job.retry_on_reconfigure(write)


def load(engine: Engine, folder: Path) -> dict[str, Any] | None:
    """Load the optimizers' part of our file, and return all of it, or None if the checkpoint has no such file."""
    path, optimizers = folder / FILE_NAME, list(engine.replica.optimizer_steps)
    saved = None
    if path.is_file():
        files.check_intact(path)
        schema.check_format(saved := files.load(path))
    counts = saved and [each["updates"] for each in saved["optimizers"]]
    schema.check_same_checkpoint(engine.comm, f"one after {counts} updates" if saved else f"one without {FILE_NAME}")
    if saved is None:
        return None
    if len(saved["optimizers"]) != len(optimizers):
        raise CheckpointError(
            f"{path} has {len(saved['optimizers'])} optimizers, but {len(optimizers)} have been prepared.",
            on_all_workers=True,
        )
    for optimizer, own in zip(optimizers, saved["optimizers"], strict=True):
        engine.states.load(optimizer, own)
    engine.replica.refresh()
    return saved
