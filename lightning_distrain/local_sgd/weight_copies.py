"""Keeps running averages of the weights, such as an EMA, equal on workers that take local steps.

Such an average is linear in the weights. So the mean of the workers' copies is the running average of their mean
weights, and replacing each copy by that mean changes no later mean.
"""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lightning_distrain.averaging.consistency import average_differing
from lightning_distrain.comm.communicator import Communicator

_LABEL = "the averaging of copies of the weights"


def find(models: Iterable[nn.Module], candidates: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors of those candidates that have the shapes of a model's weights, in the same order.

    A candidate may be a module, a dictionary or a list of tensors. An ``AveragedModel`` always counts.
    """
    models = list(models)
    own = {id(each) for model in models for each in (*model.parameters(), *model.buffers())}
    layouts = [
        _shapes(tensors)
        for model in models
        for part in (model, *model.children())
        for tensors in (part.parameters(), (each for each in part.parameters() if each.requires_grad), _state(part))
    ]
    found: dict[str, Tensor] = {}
    for name, candidate in candidates.items():
        tensors = _tensors_in(candidate)
        if isinstance(candidate, AveragedModel) or _shapes(tensors) in layouts:
            found |= {f"{name}:{index}": each for index, each in enumerate(tensors) if id(each) not in own}
    return found


def average(comm: Communicator, tensors: Mapping[str, Tensor]) -> None:
    """Replace each tensor that all workers have by its mean over them. Every worker must call it."""
    counts = comm.all_gather_object(_LABEL, len(tensors))
    if all(counts):
        common = set(tensors).intersection(*comm.all_gather_object(_LABEL, set(tensors)))
        average_differing(comm, _LABEL, {name: tensors[name] for name in sorted(common)})


def _tensors_in(candidate: object) -> list[Tensor]:
    if isinstance(candidate, nn.Module):
        return _state(candidate)
    values = list(candidate.values()) if isinstance(candidate, Mapping) else candidate
    is_tensors = isinstance(values, list | tuple) and all(isinstance(each, Tensor) for each in values)
    return list(values) if is_tensors else []  # type: ignore[call-overload]


def _state(module: nn.Module) -> list[Tensor]:
    return [each for each in module.state_dict(keep_vars=True).values() if isinstance(each, Tensor)]


def _shapes(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in tensors]
