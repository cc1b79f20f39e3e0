"""Finds out whether a loss reads Trainer's ``num_items_in_batch``, and so is a mean over tokens and not samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


class CountWatch:
    def __init__(self) -> None:
        self.is_read = False

    def watched(self, count: Any) -> Any:
        """Return a stand-in for ``count`` that notes any use of it, or ``count`` itself once that is known."""
        self.is_read |= count is not None and not isinstance(count, Tensor)
        if self.is_read or count is None:
            return count
        result = count.as_subclass(_Count)
        result.watch, result.plain = self, count
        return result


class _Count(Tensor):
    watch: CountWatch
    plain: Tensor

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _read(self) -> Tensor:
        self.watch.is_read = True
        return self.plain
