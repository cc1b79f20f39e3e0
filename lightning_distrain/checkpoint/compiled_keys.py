"""Lets a ``state_dict`` load whether or not the same blocks were compiled when it was saved."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

_COMPILED = "_orig_mod"


def with_keys_of(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Rename a saved ``state_dict``'s keys to the module's own, which depend on which blocks are compiled."""
    own = {_uncompiled(name): name for name, _ in module.named_modules(remove_duplicate=False)}
    if not any(_COMPILED in name for name in (*own.values(), *state)):
        return state if isinstance(state, dict) else dict(state)

    def renamed(key: str) -> str:
        atoms = _uncompiled(key).split(".")
        length = max(count for count in range(len(atoms)) if ".".join(atoms[:count]) in own)
        return ".".join(filter(None, [own[".".join(atoms[:length])], *atoms[length:]]))

    result: Any = OrderedDict((renamed(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    result._metadata = {own.get(_uncompiled(name), name): version for name, version in versions.items()}
    return cast(dict[str, Any], result)


def _uncompiled(name: str) -> str:
    return ".".join(atom for atom in name.split(".") if atom != _COMPILED)
