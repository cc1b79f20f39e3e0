"""Adapts a Trainer to a model that is split over a group of workers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.parallel.splitting import parts_of
from lightning_distrain.strategies.internals.names import patch, unwrap_optimizer


def adapt_to_split(trainer: Any, courier: Courier, undo: ExitStack) -> None:
    assert courier.mesh is not None
    strategy, precision = trainer.strategy, trainer.precision_plugin
    trainer.lightning_module._device_mesh = courier.mesh.device_mesh

    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = parts_of(trainer.lightning_module)
        assert parts is not None
        return parts.run(partial(original, *args, **kwargs), args[:1])

    def update_of(optimizer: Any) -> Any:
        return strategy._training_replica().updates[unwrap_optimizer(optimizer)]

    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        patch(undo, strategy, step, run)
    patch(undo, precision, "clip_grad_by_norm", lambda _, optimizer, limit: update_of(optimizer).clip_norm(limit))
    patch(undo, precision, "clip_grad_by_value", lambda _, optimizer, limit: update_of(optimizer).clip_values(limit))
    # What is gathered or traced in inference mode could not be trained on afterwards.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        undo.callback(setattr, loop, "inference_mode", loop.inference_mode)
        loop.inference_mode = False
