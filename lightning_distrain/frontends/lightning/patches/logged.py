"""Makes ``self.log`` right when workers have had different batches, or have logged different keys."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.frontends.lightning.collectives import Collectives
from lightning_distrain.frontends.lightning.patches.names import patch

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "min": torch.min, "max": torch.max}
_COPIED = (
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


class Logging:
    """Adapts the logged values of a run's loops."""

    def __init__(self, trainer: Any, comm: Communicator, collectives: Collectives, undo: ExitStack) -> None:
        self._trainer, self._comm, self._collectives, self._undo = trainer, comm, collectives, undo
        self._adapted: dict[int, LoggedValues] = {}
        # An epoch's last hooks may log more, and no hook follows them.
        patch(undo, trainer._logger_connector, "on_epoch_end", self._end_epoch)

    def adapt(self, results: Any) -> "LoggedValues":
        self._adapted[id(results)] = LoggedValues(self._trainer, results, self._comm, self._collectives, self._undo)
        return self._adapted[id(results)]

    def _end_epoch(self, original: Callable[[], None]) -> None:
        if (values := self._adapted.get(id(self._trainer._results))) is not None:
            values.settle()
        original()


class LoggedValues:
    """Adapts one loop's ``_ResultCollection``.

    Lightning reduces an epoch's values one by one, unnamed, whenever something first reads them. ``settle`` reduces
    them all at once and by name, at a point that every worker passes.
    """

    def __init__(
        self, trainer: Any, results: Any, comm: Communicator, collectives: Collectives, undo: ExitStack
    ) -> None:
        self._trainer, self._results = trainer, results
        self._comm, self._collectives = comm, collectives
        self._adopted: set[str] = set()
        # Lightning's reductions have no names, so workers that log different keys would mix their values.
        patch(undo, results, "update_metrics", self._update)
        patch(undo, results, "metrics", self._read)

    def settle(self, had_batches: bool = True) -> None:
        """Reduce the epoch's values. A worker without batches also gets the unsynchronised ones, for callbacks."""
        own = {key: self._describe(entry) for key, entry in self._epoch_entries() if key not in self._adopted}
        by_worker = self._comm.all_gather_object("the reduction of the epoch's logged values", own)
        by_worker = by_worker[:: self._comm.layout.batch_sharers]
        for key in sorted({key for entries in by_worker for key in entries}):
            reports = [entries[key] for entries in by_worker if key in entries]
            call = reports[0]["call"]
            if "sum" not in reports[0]:
                self._settle_metric(key, call, key in own, any(report["fresh"] for report in reports))
            elif call["sync_dist"] or (key not in own and not had_batches):
                if key not in own:
                    self._adopt(key, call, torch.zeros((), device=self._comm.device))
                self._results[key]._computed = _combine(call["reduce_fx"], reports).to(self._comm.device)

    def unsettle(self) -> None:
        """Forget the reduced values of the current loader, because more batches are to come."""
        for _, entry in self._epoch_entries():
            entry._computed = None
            if not entry.is_tensor:
                entry.value._computed = None

    def _settle_metric(self, key: str, call: dict[str, Any], is_own: bool, fresh: bool) -> None:
        if not is_own:
            metric = self._trainer.lightning_module.get_submodule(call["metric_attribute"])
            if not metric.sync_on_compute:
                return
            self._adopt(key, call, metric)
        if fresh:
            self._results[key].compute()

    def _adopt(self, key: str, call: dict[str, Any], value: Any) -> None:
        with self._collectives.about(key, mute=True):
            self._results.log(value=value, batch_size=0, sync_dist_fn=self._trainer.strategy.reduce, **call)
        self._adopted.add(key)

    def _epoch_entries(self) -> list[tuple[str, Any]]:
        return [
            (key, entry)
            for key, entry in self._results.valid_items()
            if entry.meta.on_epoch and not entry.meta.sync.rank_zero_only and entry.meta.sync.group is None
        ]

    def _describe(self, entry: Any) -> dict[str, Any]:
        meta = entry.meta
        call = {name: getattr(meta, name) for name in _COPIED}
        call |= {
            "fx": meta.fx.partition(".")[0],
            "reduce_fx": meta.reduce_fx.__name__,
            "sync_dist": bool(meta.sync.should),
        }
        if not entry.is_tensor:
            return {"call": call, "fresh": entry._computed is None}
        return {"call": call, "sum": entry.value, "count": getattr(entry, "cumulated_batch_size", None)}

    @torch.compiler.disable
    def _update(self, original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        self._adopted.discard(key)
        entry = self._results[key]
        stand_in = self._trainer.training and self._trainer.strategy.is_stand_in_batch and entry.is_tensor
        earlier = entry.value if stand_in else None
        with self._collectives.about(_subject(entry), abstain=stand_in):
            original(key, value, 0 if stand_in else batch_size)
        if stand_in and entry.meta.on_epoch:
            entry.value = earlier

    def _read(self, original: Callable[[bool], Any], on_step: bool) -> Any:
        """Return the metrics, first reducing by name and in sorted order what was logged since the last ``settle``."""
        for _, entry in sorted(self._epoch_entries()) if not on_step else ():
            if entry._computed is None and (entry.meta.sync.should or not entry.is_tensor):
                with self._collectives.about(_subject(entry)):
                    entry.compute()
        return original(on_step)


def _subject(entry: Any) -> str:
    return f"self.log({entry.meta.name!r}, sync_dist=True)"


def _combine(reduction: str, reports: list[dict[str, Any]]) -> Tensor:
    sums = torch.stack([report["sum"] for report in reports])
    if reduction == "mean":
        return sums.sum(0) / sum(report["count"] for report in reports)
    return _REDUCTIONS[reduction](sums)
