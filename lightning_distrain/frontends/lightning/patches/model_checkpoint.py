"""Keeps a ``ModelCheckpoint``'s record of the best files true, and the same on all workers."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.frontends.lightning.patches.names import patch
from lightning_distrain.membership.elastic.job import ElasticJob


class _NotWritten(Exception):
    """Raised to leave the callback before it deletes the previous file."""


def adapt(callback: Any, comm: Communicator, own: object, was_written: Callable[[], bool], undo: ExitStack) -> None:
    """Make the callback use worker 0's metrics, and forget a save after which ``was_written()`` is False.

    It saves to the folder ``own`` if a new worker 0's host lacks the folder of the first worker 0.
    """
    can_forget = False

    def save(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        if can_forget and not was_written():
            raise _NotWritten

    def save_or_forget(original: Callable[..., None], *args: Any) -> None:
        nonlocal can_forget
        _keep_folder_on_host(callback, comm, own)
        before, can_forget = vars(callback) | {"best_k_models": copy.copy(callback.best_k_models)}, True
        try:
            original(*args)
        except _NotWritten:
            vars(callback).update(before)
        finally:
            can_forget = False

    patch(undo, callback, "_monitor_candidates", _agreed_candidates)
    patch(undo, callback, "_save_checkpoint", save)
    for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
        patch(undo, callback, name, save_or_forget)


def _keep_folder_on_host(callback: Any, comm: Communicator, own: object) -> None:
    job = comm.job
    if isinstance(job, ElasticJob) and not job.is_detached and job.settled and job.settled.members[0].host:
        is_here = "://" in str(callback.dirpath) or os.path.isdir(os.path.dirname(callback.dirpath))
        folder = str(callback.dirpath if is_here else own)
        callback.dirpath = comm.all_gather_object("the choice of a checkpoint folder", folder)[0]


def _agreed_candidates(original: Callable[[Any], dict[str, Any]], trainer: Any) -> dict[str, Any]:
    """Give ``ModelCheckpoint`` the values of worker 0, which are also the logged ones, on every worker."""
    own = original(trainer)
    if (comm := trainer.strategy._usable_comm()) is None:
        return own
    tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
    for values in reversed(comm.all_gather_object("the agreement on the best checkpoint", tensors)):
        own |= {name: value.to(comm.device) for name, value in values.items()}
    return own
