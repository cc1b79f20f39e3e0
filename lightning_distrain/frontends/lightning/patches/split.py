"""Adapts a Trainer to a model that is split over a group of workers."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch, unwrap_optimizer
from lightning_distrain.gradients.registry import parameters_of
from lightning_distrain.model_parallel.base import refusal


def check_trainer(trainer: Any, kind: str) -> None:
    callbacks = {base.__name__ for each in trainer.callbacks for base in type(each).__mro__}
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        cause = "precision=16-mixed, whose GradScaler would judge each part alone. Use bf16-mixed"
    elif kind == "sharded" and not trainer.lightning_module.automatic_optimization:
        cause = "manual optimization, which steps while the model is gathered. Use Fabric"
    elif kind != "sharded" and trainer.strategy._layer_sync is not None:
        cause = "sync_batchnorm, which takes every worker for a replica"
    elif averaging := callbacks & {"WeightAveraging", "StochasticWeightAveraging"}:
        cause = f"{min(averaging)}, which keeps a copy of the whole model"
    else:
        return
    raise refusal(f"{kind.capitalize()} parallelism does not work with {cause}.")


def adapt_to_split(trainer: Any, comm: Communicator, undo: ExitStack) -> None:
    strategy, precision = trainer.strategy, trainer.precision_plugin
    trainer.lightning_module._device_mesh = mesh_of(comm).device_mesh

    def update_of(optimizer: Any) -> Any:
        return strategy._training_engine().replica.optimizer_steps[unwrap_optimizer(optimizer)]

    # Lightning would clip each part by its own norm.
    patch(undo, precision, "clip_grad_by_norm", lambda _, optimizer, limit: update_of(optimizer).clip_norm(limit))
    patch(undo, precision, "clip_grad_by_value", lambda _, optimizer, limit: update_of(optimizer).clip_values(limit))
    finetuning = module_beside(trainer, "callbacks").BaseFinetuning
    undo.callback(setattr, finetuning, "filter_on_optimizer", vars(finetuning)["filter_on_optimizer"])
    finetuning.filter_on_optimizer = staticmethod(_not_in_optimizer)
    # What is gathered or traced in inference mode could not be trained on afterwards.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        undo.callback(setattr, loop, "inference_mode", loop.inference_mode)
        loop.inference_mode = False


def _not_in_optimizer(optimizer: Any, params: Iterable[Any]) -> list[Any]:
    """Return the ``params`` not in the optimizer, by identity. Lightning's test by value fails for a split model."""
    known = set(parameters_of(optimizer))
    return [each for each in params if each not in known]
