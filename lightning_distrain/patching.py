"""Replaces a method on one object or class, reversibly."""

import functools
from collections.abc import Callable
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


def replace_on_class(owner: type, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Make a method call ``replacement(original, self, ...)`` on all instances, and return a function to undo it."""
    original = vars(owner)[name]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)
    return lambda: setattr(owner, name, original)
