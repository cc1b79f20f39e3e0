"""The methods that several front ends have alike."""

from torch import Tensor

from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport


class Observed:
    """None of them waits for another worker, so one worker alone may call them."""

    _engine: Engine | None
    _wants_profile = False
    _figures: tuple[TrainingMetrics, ProfilingReport | None] = TrainingMetrics(), None
    """For a process that does not train itself, such as a notebook whose forks have."""

    def get_metrics(self) -> TrainingMetrics:
        """Running totals, which are always kept."""
        return self._figures[0] if self._engine is None else self._engine.observer.metrics()

    def enable_profiling(self) -> None:
        """From the next step on."""
        self._wants_profile = True
        if self._engine is not None:
            self._engine.observer.enable_profiling()

    def get_profiling_report(self) -> ProfilingReport | None:
        """None until profiling has been enabled."""
        if self._engine is None:
            return self._figures[1] or (ProfilingReport() if self._wants_profile else None)
        return self._engine.observer.report()


class FrontEnd(Observed):
    """The properties of both strategies and of ``DistributedDataParallel``."""

    @property
    def did_update(self) -> bool:
        """Whether the last optimizer step changed the weights. Step a scheduler by hand only if it did."""
        return self._engine is not None and self._engine.did_update

    @property
    def is_stand_in_batch(self) -> bool:
        """Whether this worker has run out of data and is repeating a batch, with weight 0, to stay in step."""
        return self._engine is not None and self._engine.data.weights.is_stand_in

    @property
    def job_step(self) -> float:
        """The first optimizer's updates so far. Asynchronous: their mean over the workers, to drive a scheduler by."""
        return 0 if self._engine is None else self._engine.replica.job_step

    @property
    def staleness(self) -> Staleness | None:
        """Asynchronous: the ``mean``, ``max`` and ``limit`` of the job's pushes so far."""
        return None if self._engine is None else self._engine.replica.staleness

    def sync_parameters(self) -> None:
        """Gives every worker the parameters and buffers of worker 0; under local steps, the agreed ones."""
        self._training_engine().replica.sync_parameters()

    def set_batch_weight(self, weight: float | Tensor) -> None:
        """What the current micro-batch's loss is a mean over, such as a token count. The default is the batch size."""
        self._training_engine().data.weights.set(weight)

    def _training_engine(self) -> Engine:
        if self._engine is None:
            raise ConfigurationError("Training has not started: call fit() or launch() first.")
        return self._engine
