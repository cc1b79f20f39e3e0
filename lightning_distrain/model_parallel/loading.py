"""Lets a split module and its optimizer load the state of whole ones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_distrain.model_parallel.folder import Stored, fetched
from lightning_distrain.model_parallel.shard_spec import like, spec_of


def accept_whole_state(module: nn.Module) -> None:
    for each in module.modules():
        each.register_load_state_dict_pre_hook(_take_own_parts)


def part_of(parameter: Tensor, value: Any) -> Any:
    """Return this worker's part of ``value`` if it is a whole tensor of the parameter's shape, or else all of it."""
    spec = spec_of(parameter)
    if isinstance(value, DTensor) or not isinstance(value, Tensor | Stored) or tuple(value.shape) != spec.shape:
        return fetched(value)
    part = spec.take(value)
    return like(parameter, part.to(parameter.device)) if isinstance(parameter, DTensor) else part


def part_of_state(parameter: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return this worker's part of an optimizer's state for one parameter."""
    return {} if spec_of(parameter).is_foreign else {key: part_of(parameter, value) for key, value in state.items()}


def part_of_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    indices = (index for group in saved["param_groups"] for index in group["params"])
    own = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parameters = dict(zip(indices, own, strict=False))
    states = {
        index: part_of_state(parameters[index], state) if index in parameters else fetched(state)
        for index, state in saved["state"].items()
    }
    rest = fetched({key: value for key, value in saved.items() if key != "state"})
    return {**rest, "state": {index: state for index, state in states.items() if state}}


def _take_own_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    if callable(reshard := getattr(module, "reshard", None)):
        reshard()
    for key, value in list(state.items()):
        if key.startswith(prefix) and "." not in (name := key.removeprefix(prefix)):
            parameter = module._parameters.get(name)
            state[key] = fetched(value) if parameter is None else part_of(parameter, value)
