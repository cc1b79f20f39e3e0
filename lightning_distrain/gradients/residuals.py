"""Saves and loads compression residuals. A resume on other workers keeps their mean, which is what is unsent."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.compression import working_dtype
from lightning_distrain.gradients.group import GradientGroup


def on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def own_residuals(averager: Averager) -> dict[str, Any]:
    return {"residuals": on_cpu(averager.feedback.residuals), "residual_share": averager.link.residual_share}


def restore_residuals(
    averager: Averager, workers: list[dict[str, Any]], warm_starts: Mapping[str, Tensor], group: GradientGroup
) -> None:
    """Load the residuals and warm starts. ``workers`` has each worker's ``own_residuals``, or is empty."""
    residuals: dict[str, Tensor] = {}
    if [worker["residual_share"] for worker in workers] == averager.link.residual_shares:
        residuals = workers[averager.comm.place.replica]["residuals"]
    elif averager.link.residual_share:
        for worker in workers:
            for name, tensor in worker["residuals"].items():
                residuals[name] = residuals.get(name, 0) + tensor * (worker["residual_share"] / len(workers))
    fitting = {
        name: tensor.to(parameter.device, working_dtype(parameter.dtype), copy=True)
        for name, tensor in warm_starts.items()
        if (parameter := group.parameters.get(name)) is not None and tensor.shape[1] == parameter.shape[1:].numel()
    }
    averager.feedback.load(group.placed(residuals), fitting)
