"""The anchors: the weights after the last exchange, from which each worker's changes are measured."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_distrain.averaging.norms import stacked
from lightning_distrain.compression import working_dtype


class Anchors(dict[str, Tensor]):
    """The anchors by parameter name, in at least float32. A parameter gets one just before its first local step."""

    def take(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            if name not in self and parameter.requires_grad:
                dtype = working_dtype(parameter.dtype)
                self[name] = parameter.data.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.pop(name, None)

    def change(self, name: str, parameter: Tensor) -> Tensor:
        """Return the parameter's change since its anchor, leaving out the rounding to a low-precision dtype."""
        anchor = self[name]
        start = anchor if anchor.dtype == parameter.dtype else anchor.to(parameter.dtype).to(anchor.dtype)
        return torch.sub(parameter.data, start, out=torch.empty_like(anchor))

    def move(self, name: str, parameter: Tensor, step: Tensor, sent: Tensor | None) -> None:
        """Move the anchor by ``step``, and replace the change that was ``sent`` with it in the parameter.

        The worker's later changes are kept. ``sent`` is None if there are none.
        """
        anchor = self[name]
        if sent is None:
            parameter.data.copy_(anchor.add_(step))
        elif anchor.dtype == parameter.dtype:
            anchor.add_(step)
            parameter.data.add_(step).sub_(sent)
        else:
            since = self.change(name, parameter).sub_(sent)
            parameter.data.copy_(since.add_(anchor.add_(step)))


def keep_zeros(anchors: list[Tensor], changes: list[Tensor]) -> Tensor:
    """Return for each anchor whether it has zeros, all of which its change leaves alone, as under a mask."""
    return stacked([_keeps_zeros(anchor, change) for anchor, change in zip(anchors, changes, strict=True)])


def _keeps_zeros(anchor: Tensor, change: Tensor) -> Tensor:
    has_zeros = anchor.count_nonzero() < anchor.numel()
    if anchor.is_cpu and not has_zeros:  # On a GPU, this shortcut would make the host wait.
        return has_zeros
    return has_zeros & ~torch.logical_and(anchor == 0, change).any()


# Kept outside the hook, because hooks are copied and pickled with the module.
_listeners: "weakref.WeakKeyDictionary[nn.Module, Callable[[], None]]" = weakref.WeakKeyDictionary()


def watch_loading(module: nn.Module, listener: Callable[[], None]) -> ExitStack:
    """Call ``listener`` when weights are loaded, so that they are not taken for a step. Closing the result stops it."""
    undo = ExitStack()
    for part in module.modules():
        if next(part.parameters(recurse=False), None) is not None:
            _listeners[part] = listener
            undo.callback(_listeners.pop, part, None)
            undo.callback(part.register_load_state_dict_post_hook(_tell_listener).remove)
    return undo


def _tell_listener(module: nn.Module, _: object) -> None:
    if (listener := _listeners.get(module)) is not None:
        listener()
