"""The methods that several front ends share."""

from torch import Tensor

from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport


class Observed:
    """The metrics and profiling methods. None waits for another worker, so one worker alone may call them."""

    _engine: Engine | None
    _wants_profile = False
    _figures: tuple[TrainingMetrics, ProfilingReport | None] = TrainingMetrics(), None
    """The metrics and report to return in a process without an engine, such as a notebook whose forks trained."""

    def get_metrics(self) -> TrainingMetrics:
        """Return the running totals of training, which are kept even without profiling."""
        return self._figures[0] if self._engine is None else self._engine.observer.metrics()

    def enable_profiling(self) -> None:
        """Start profiling from the next step on."""
        self._wants_profile = True
        if self._engine is not None:
            self._engine.observer.enable_profiling()

    def get_profiling_report(self) -> ProfilingReport | None:
        """Return the profiling report, or None if profiling has not been enabled."""
        if self._engine is None:
            return self._figures[1] or (ProfilingReport() if self._wants_profile else None)
        return self._engine.observer.report()


class FrontEnd(Observed):
    """The members that both strategies and ``DistributedDataParallel`` share."""

    @property
    def did_update(self) -> bool:
        """Whether the last optimizer step changed the weights. Step a scheduler by hand only if it did."""
        return (engine := self._engine_if_started()) is not None and engine.did_update

    @property
    def is_stand_in_batch(self) -> bool:
        """Whether this worker has run out of data and is repeating a batch, with weight 0, to stay in step."""
        return (engine := self._engine_if_started()) is not None and engine.data.weights.is_stand_in

    @property
    def job_step(self) -> float:
        """The first optimizer's updates so far. In asynchronous mode, their mean over the workers, for schedulers."""
        return 0 if (engine := self._engine_if_started()) is None else engine.replica.job_step

    @property
    def staleness(self) -> Staleness | None:
        """The ``mean``, ``max`` and ``limit`` of the staleness of the job's pushes. None unless it is asynchronous."""
        return None if (engine := self._engine_if_started()) is None else engine.replica.staleness

    def sync_parameters(self) -> None:
        """Give every worker the parameters and buffers of worker 0, or under local steps the averaged weights.

        Every worker must call it.
        """
        self._training_engine().replica.sync_parameters()

    def set_batch_weight(self, weight: float | Tensor) -> None:
        """Set how much the current micro-batch counts in the averaged gradient. Call it before backward.

        Args:
            weight: What the loss is a mean over, such as a token count. Without this call, it is the batch size.

        Raises:
            ValueError: If ``weight`` is not one finite number, 0 or more, or if training has not started.
        """
        self._training_engine().data.weights.set(weight)

    def _engine_if_started(self) -> Engine | None:
        return self._engine

    def _training_engine(self) -> Engine:
        if self._engine is None:
            raise ConfigurationError("Training has not started: call fit() or launch() first.")
        return self._engine
