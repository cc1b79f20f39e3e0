"""Lets the worker that becomes worker 0 continue the previous one's logs."""

import csv
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_only

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.frontends.lightning.patches import names
from lightning_distrain.membership.elastic.job import ElasticJob


class Takeover:
    def __init__(self, comm: Communicator, job: ElasticJob, loggers: Iterable[Any]) -> None:
        """Give the loggers worker 0's folders, or each would take the next free version. Every worker must call it."""
        self._job = job
        self._loggers = [logger for logger in loggers if names.logger_kind(logger)]
        folders = [names.logger_folder(logger) for logger in self._loggers]
        if self._loggers:
            for logger, folder in zip(
                self._loggers, comm.all_gather_object("the loggers' folders", folders)[0], strict=False
            ):
                names.set_logger_folder(logger, folder)
        job.claims.folders += [str(logger.log_dir) for logger in self._loggers]
        self._is_first = comm.rank == 0
        job.placement_listeners.append(weakref.WeakMethod(self._follow))
        self._follow()

    def _follow(self) -> None:
        job = self._job
        is_cut_off = job.generation is not None and (not job.view.has_quorum or job.claims.is_lost)
        rank_zero_only.rank = job.placement.rank or int(is_cut_off or job.is_detached)  # type: ignore[attr-defined]
        was_first, self._is_first = self._is_first, rank_zero_only.rank == 0  # type: ignore[attr-defined]
        for logger in self._loggers if self._is_first and not was_first else ():
            if names.logger_kind(logger) == "CSVLogger":
                _continue_table(logger)


def _continue_table(logger: Any) -> None:
    """Make a ``CSVLogger`` append to the existing ``metrics.csv``, which it would delete on first use."""
    table = Path(logger.log_dir) / "metrics.csv"
    if not table.is_file() or names.logger_has_begun(logger):
        return
    aside = table.replace(table.with_suffix(".kept"))
    try:
        with names.ignoring("Experiment logs directory"):
            writer = logger.experiment
    finally:
        aside.replace(table)
    with open(table, "rb+") as file:
        whole_lines = file.read().rpartition(b"\n")[0]
        file.truncate(len(whole_lines) + 1)
    if whole_lines:
        writer.metrics_keys = next(csv.reader([whole_lines.partition(b"\n")[0].decode()]))
    else:
        table.unlink()
