"""Replaces a method or an attribute of one object, or a function of a class or module, reversibly."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any


def replace_method(owner: object, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Make ``owner.name(...)`` call ``replacement(original, ...)``, and return a function that undoes this."""
    original, was_own = getattr(owner, name), name in vars(owner)

    # A bound method with the original's attributes, because that is what LR schedulers wrap and look for.
    @functools.wraps(getattr(original, "__func__", original))
    def method(_: object, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, MethodType(method, owner))
    return lambda: setattr(owner, name, original) if was_own else delattr(owner, name)


def replace_function(owner: object, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Make a class's method or a module's function call ``replacement(original, ...)``. Return a function to undo it.

    Undoing does nothing if someone else has replaced it since.
    """
    original = vars(owner)[name]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)
    return lambda: setattr(owner, name, original) if vars(owner)[name] is method else None


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Give ``owner`` these attributes inside the block."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class Patches:
    """The patches that affect the whole process. A job has one such set, and undoes it at its end."""

    def __init__(self) -> None:
        self._undo: dict[tuple[object, str], Callable[[], None]] = {}

    def add(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Apply ``replace_function``, in place of an earlier patch of the same name."""
        self._undo.pop((owner, name), lambda: None)()
        self._undo[owner, name] = replace_function(owner, name, replacement)

    def undo(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()
