"""Brings the outcome of a forked job back to the notebook's Trainer."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.model_parallel.joining import join

_CHECKPOINT_ATTRIBUTES = (
    "dirpath",
    "best_model_path",
    "best_model_score",
    "last_model_path",
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
)


@dataclass
class Outcome:
    result: Any
    loader_count: int = 1
    state: dict[str, Any] = field(default_factory=dict)
    """The Trainer's state and the weights. Only a worker that is, or may become, its host's first sends them."""


def outcome_of(trainer: Any, result: Any, comm: Communicator, with_state: bool) -> Outcome:
    weights = trainer.lightning_module.state_dict()
    if comm.mesh is not None:
        weights = comm.job.retry_on_reconfigure(lambda: join(weights, comm))
    outcome = Outcome(result, trainer.predict_loop.num_dataloaders if trainer.state.fn == "predict" else 1)
    if with_state:
        outcome.state = {
            "trainer": trainer.state,
            "weights": weights,
            "metrics": dict(trainer.callback_metrics),
            "figures": _figures(trainer.strategy) if trainer.state.fn == "fit" else None,
            "progress": [progress.state_dict() for progress in _progress(trainer)],
            "checkpoints": [
                {name: getattr(callback, name) for name in _CHECKPOINT_ATTRIBUTES if hasattr(callback, name)}
                for callback in trainer.checkpoint_callbacks
            ],
        }
    return outcome


def take_over(trainer: Any, outcomes: list[Outcome]) -> Any:
    first = outcomes[0]
    trainer.state = first.state["trainer"]
    # Not strict: a module may make layers in `setup`, which ran only in the workers.
    is_meta = any(each.is_meta for each in trainer.lightning_module.parameters())
    trainer.lightning_module.load_state_dict(first.state["weights"], strict=False, assign=is_meta)
    trainer.callback_metrics.update(first.state["metrics"])
    for progress, saved in zip(_progress(trainer), first.state["progress"], strict=True):
        progress.load_state_dict(saved)
    for callback, attributes in zip(trainer.checkpoint_callbacks, first.state["checkpoints"], strict=False):
        vars(callback).update(attributes)
    if trainer.state.fn != "predict" or first.result is None:
        return first.result
    if first.loader_count == 1:
        return _interleave([outcome.result for outcome in outcomes])
    return [_interleave(list(parts)) for parts in zip(*(outcome.result for outcome in outcomes), strict=True)]


def _figures(strategy: Any) -> tuple[Any, Any]:
    return strategy.get_metrics(), strategy.get_profiling_report()


def _interleave(shards: list[list[Any]]) -> list[Any]:
    """Merge the workers' results into the order of one process, given that they took the batches in turn."""
    gap = object()
    return [batch for turn in itertools.zip_longest(*shards, fillvalue=gap) for batch in turn if batch is not gap]


def _progress(trainer: Any) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop
    return [
        trainer.fit_loop.epoch_progress,
        loop.batch_progress,
        loop.automatic_optimization.optim_progress,
        loop.manual_optimization.optim_step_progress,
    ]
