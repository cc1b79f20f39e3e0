"""The content of a profiling report, apart from how it is printed and saved."""

from dataclasses import dataclass, field

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.telemetry.findings import Bottleneck, Recommendation, StepTimes, TrendPoint, WorkerProfile
from lightning_distrain.telemetry.forecast import USUAL_LATENCY_MS, Forecast, Projection
from lightning_distrain.telemetry.trace import Timeline


@dataclass(frozen=True, kw_only=True)
class Figures:
    steps: int = 0
    setting: str = ""
    step_seconds: float = 0.0
    times: StepTimes = field(default_factory=StepTimes)
    efficiency: float | None = None
    samples_per_second: float = 0.0
    hidden_share: float | None = None
    link_gigabits: float | None = None
    workers: tuple[WorkerProfile, ...] = ()
    trend: tuple[TrendPoint, ...] = ()
    bottlenecks: tuple[Bottleneck, ...] = ()
    cause: Bottleneck | None = None
    recommendations: tuple[Recommendation, ...] = ()
    _forecast: Forecast | None = field(default=None, repr=False, compare=False)
    _timelines: list[Timeline] = field(default_factory=list, repr=False, compare=False)

    def project(
        self,
        workers: int | None = None,
        gigabits: float | None = None,
        workers_per_host: int | None = None,
        latency_ms: float = USUAL_LATENCY_MS,
    ) -> Projection:
        """Predict the same job's step time on another cluster. An argument that is None stays as measured.

        Args:
            workers: The number of workers, up to 1,024.
            gigabits: The rate at which each host can send, up to 100 Gbit/s.
            workers_per_host: The number of workers on each host.
            latency_ms: The delay of each hop of a ring.

        Raises:
            ValueError: If an argument is invalid, the profile has no exchange yet, or the model is split.
        """
        if self._forecast is None:
            raise ConfigurationError(
                "A projection needs a profile with at least one exchange in it, of a model that is not split."
            )
        return self._forecast.project(workers, gigabits, workers_per_host, latency_ms)
