"""Autograd hooks that report when a backward pass begins, when each gradient arrives, and when the pass ends."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def watchers_of(parameter: Tensor) -> list["BackwardHooks"]:
    """Return the ``BackwardHooks`` that have their hooks on this parameter, the earliest first."""
    owners = (getattr(hook, "__self__", None) for hook in (parameter._backward_hooks or {}).values())
    return [each for each in owners if isinstance(each, BackwardHooks)]


def release(parameters: Iterable[Tensor]) -> None:
    """Make the front ends that train these parameters give them up. Frozen ones may be shared."""
    for parameter in parameters:
        for earlier in watchers_of(parameter) if parameter.requires_grad else ():
            earlier.give_up(parameter)


class BackwardHooks:
    def __init__(self, on_begin: Callable[[], None], on_gradient: Callable[[Tensor], None]) -> None:
        self._on_begin, self._on_gradient = on_begin, on_gradient
        self._handles: dict[Tensor, list[RemovableHandle]] = {}
        self._shared: set[Tensor] = set()
        """The parameters that were frozen when a second front end set them up."""
        self.give_up: Callable[[Tensor], None] = self.forget_parameter
        """Called when another front end is to train a parameter that has these hooks."""

    def watch_parameter(self, parameter: Tensor) -> None:
        """Register the hooks on a parameter, even a frozen one, as it may be unfrozen at any time."""
        if parameter in self._handles or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        release([parameter])
        if earlier := watchers_of(parameter):
            for each in (*earlier, self):
                each._shared.add(parameter)
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        self._handles[parameter] = [
            parameter.register_hook(self._begin),
            parameter.register_post_accumulate_grad_hook(self._on_gradient),
        ]
        parameter.requires_grad_(trainable)

    def settle_shared(self) -> bool:
        """Leave each shared parameter that has been unfrozen to its latest watcher. Return whether we kept all."""
        has_kept = True
        for parameter in [each for each in self._shared if each.requires_grad]:
            for earlier in watchers_of(parameter)[:-1]:
                earlier.give_up(parameter)
                has_kept &= earlier is not self
            self._shared.discard(parameter)
        return has_kept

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
        self._shared.discard(parameter)
        for handle in self._handles.pop(parameter, ()):
            handle.remove()

    def remove(self) -> None:
        for parameter in list(self._handles):
            self.forget_parameter(parameter)

    @torch.utils.hooks.unserializable_hook
    def _begin(self, _: Tensor) -> None:
        self._on_begin()
