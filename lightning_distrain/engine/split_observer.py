"""Metrics where several workers make up one replica."""

import math
from dataclasses import replace

from lightning_distrain.engine.observer import Observer
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport


class SplitObserver(Observer):
    def metrics(self) -> TrainingMetrics:
        """Return the metrics without the norm before averaging, which is not known for the whole model."""
        norms = [
            each for update in self._replica.optimizer_steps.values() if (each := vars(update)["last_norm"]) is not None
        ]
        return replace(super().metrics(), grad_norm_before=None, grad_norm_after=math.hypot(*norms) if norms else None)

    def report(self) -> ProfilingReport | None:
        """Return the report without the parts that need the cost model, which assumes whole replicas."""
        if (report := super().report()) is None:
            return None
        layout, kept = self._replica.comm.layout, ("data", "memory")
        return replace(
            report,
            setting=f"{layout.kind} in groups of {layout.group_size}; {report.setting}" if report.steps else "",
            link_gigabits=None,
            recommendations=tuple(each for each in report.recommendations if each.bottleneck in kept),
            _forecast=None,
        )

    def _samples(self) -> int:
        return super()._samples() // self._replica.comm.layout.batch_sharers
