"""The parts of a profiling report. Times are seconds for one step."""

from dataclasses import astuple, dataclass
from typing import Any, Literal

Kind = Literal["communication", "compute", "data", "slow_worker", "memory"]


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    data: float = 0.0
    compute: float = 0.0
    encoding: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


@dataclass(frozen=True, kw_only=True)
class WorkerProfile:
    rank: int
    host: str
    times: StepTimes
    samples_per_second: float
    memory_bytes: int
    utilization: float


@dataclass(frozen=True, kw_only=True)
class TrendPoint:
    """The mean worker's figures for the steps since the previous point."""

    step: int
    workers: int
    times: StepTimes
    samples_per_second: float


@dataclass(frozen=True, kw_only=True)
class Bottleneck:
    kind: Kind
    seconds: float
    share: float
    detail: str
    worker: int | None = None


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    bottleneck: Kind
    advice: str
    overrides: tuple[str, ...]
    """The change as Hydra overrides, to put after the run's own."""
    settings: dict[str, Any]
    """The change as keywords of the strategy or the config. It is empty if the loader must change."""
    predicted_step_seconds: float
    predicted_gain: float
    """The step rate as a multiple of the present one."""
