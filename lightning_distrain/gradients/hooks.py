"""Autograd hooks that report when a backward pass begins, when each gradient arrives, and when the pass ends."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_watched(parameter: Tensor) -> bool:
    """Return whether some ``BackwardHooks`` has its hooks on this parameter."""
    hooks = parameter._backward_hooks or {}
    return any(isinstance(getattr(hook, "__self__", None), BackwardHooks) for hook in hooks.values())


class BackwardHooks:
    def __init__(self, on_begin: Callable[[], None], on_gradient: Callable[[Tensor], None]) -> None:
        self._on_begin, self._on_gradient = on_begin, on_gradient
        self._handles: dict[Tensor, list[RemovableHandle]] = {}

    def watch_parameter(self, parameter: Tensor) -> None:
        """Register the hooks on a parameter, even a frozen one, as it may be unfrozen at any time."""
        if parameter in self._handles or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        self._handles[parameter] = [
            parameter.register_hook(self._begin),
            parameter.register_post_accumulate_grad_hook(self._on_gradient),
        ]
        parameter.requires_grad_(trainable)

    def run_last(self) -> None:
        """Move our hooks behind the user's, such as a mask, because ours may send the gradient at once."""
        for parameter, handles in self._handles.items():
            if parameter.requires_grad and next(reversed(parameter._post_accumulate_grad_hooks)) != handles[1].id:
                handles.pop().remove()
                handles.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def watch_output(self, output: object) -> None:
        """Hook the outputs, which see the outermost pass. Under reentrant checkpointing, parameters see inner ones."""
        for leaf in tree_leaves(output):
            inner = vars(leaf).values() if not isinstance(leaf, Tensor) and hasattr(leaf, "__dict__") else [leaf]
            for tensor in inner:
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(self._begin)

    def forget_parameter(self, parameter: Tensor) -> None:
        for handle in self._handles.pop(parameter, ()):
            handle.remove()

    def remove(self) -> None:
        for parameter in list(self._handles):
            self.forget_parameter(parameter)

    @torch.utils.hooks.unserializable_hook
    def _begin(self, _: Tensor) -> None:
        self._on_begin()
