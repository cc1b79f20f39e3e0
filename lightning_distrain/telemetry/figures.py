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
    """The step rate as a share of that without communication."""
    samples_per_second: float = 0.0
    hidden_share: float | None = None
    link_gigabits: float | None = None
    """What the link carried while it was in use. A link that is no bottleneck may be faster."""
    workers: tuple[WorkerProfile, ...] = ()
    trend: tuple[TrendPoint, ...] = ()
    bottlenecks: tuple[Bottleneck, ...] = ()
    """The costliest first."""
    cause: Bottleneck | None = None
    """The first of them other than compute, if it takes a fifth of the step. None: the job is healthy."""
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
        """The same job on another cluster. ``gigabits`` is what each host can send; None means as measured."""
        if self._forecast is None:
            raise ConfigurationError(
                "A projection needs a profile with at least one exchange in it, of a model that is not split."
            )
        return self._forecast.project(workers, gigabits, workers_per_host, latency_ms)
