"""Keeps torchmetrics correct on uneven shards, and gives its collectives our timeout and checks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_distrain.comm.communicator import Communicator


class Gather:
    """A ``dist_sync_fn`` that sends a whole list state with its first element, as workers' lists differ in length."""

    def __init__(self, name: str, metric: Metric, comm: Communicator) -> None:
        self._label = f"the synchronisation of the metric {name!r}"
        self._metric, self._comm = metric, comm
        self._already_sent = 0

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if self._already_sent:
            self._already_sent -= 1
            return []
        lists = (state for state in self._metric.metric_state.values() if isinstance(state, list))
        own = next((state for state in lists if state and state[0] is tensor), [tensor])
        by_rank = self._comm.all_gather_among_active(self._label, own)
        gathered = [each for rank, each in by_rank.items() if rank % self._comm.layout.batch_sharers == 0]
        self._already_sent = len(own) - 1
        parts = [part.to(tensor.device) for tensors in gathered for part in tensors]
        if tensor.shape == (0,) or len(own) == 1:
            # A worker without updates sends an empty float vector, whatever the shape and dtype of the others.
            dtypes = {(part.dtype, part.dim()) for part in parts}
            parts = parts if len(dtypes) == 1 else [part for part in parts if part.shape != (0,)] or parts
        return parts

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        """Pickle as None, so that a copy of the metric, which is not part of the job, uses the default function."""
        return type(None), ()


def route_metrics(module: nn.Module, comm: Communicator, undo: ExitStack | None = None) -> None:
    for name, metric in module.named_modules():
        if isinstance(metric, Metric) and metric.dist_sync_fn is None and metric.process_group is None:
            metric.dist_sync_fn = Gather(name, metric, comm)
            if undo is not None:
                undo.callback(setattr, metric, "dist_sync_fn", None)


def sync_other_metric(
    comm: Communicator, original: Callable[..., None], metric: Metric, gather: Any = gather_all_tensors, **options: Any
) -> None:
    """Run ``Metric._sync_dist`` through ``comm``, unless the metric has a function or a group of its own."""
    if gather is gather_all_tensors and (options.get("process_group") or metric.process_group) is None:
        gather = Gather(type(metric).__name__, metric, comm)
    # Retried as a whole, so that all of a metric's states come from the same workers.
    comm.job.retry_on_reconfigure(lambda: original(metric, gather, **options))


@contextmanager
def metrics_unchanged(module: nn.Module) -> Iterator[None]:
    """Undo the block's updates to the module's metrics, so that a stand-in batch is not counted twice."""
    states = [
        (metric, name, list(value) if isinstance(value, list) else value.clone())
        for metric in module.modules()
        if isinstance(metric, Metric)
        for name, value in metric.metric_state.items()
    ]
    try:
        yield
    finally:
        for metric, name, value in states:
            setattr(metric, name, value)
