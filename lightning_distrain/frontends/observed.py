"""The calls for metrics and profiling, which all front ends share."""

from lightning_distrain.engine.engine import Replica
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport


class Observed:
    """None of them waits for another worker, so one worker alone may call them."""

    _replica: Replica | None
    _wants_profile = False
    _figures: tuple[TrainingMetrics, ProfilingReport | None] = TrainingMetrics(), None
    """For a process that does not train itself, such as a notebook whose forks have."""

    def get_metrics(self) -> TrainingMetrics:
        """Running totals, which are always kept."""
        return self._figures[0] if self._replica is None else self._replica.observer.metrics()

    def enable_profiling(self) -> None:
        """From the next step on."""
        self._wants_profile = True
        if self._replica is not None:
            self._replica.observer.enable_profiling()

    def get_profiling_report(self) -> ProfilingReport | None:
        """None until profiling has been enabled."""
        if self._replica is None:
            return self._figures[1] or (ProfilingReport() if self._wants_profile else None)
        return self._replica.observer.report()
