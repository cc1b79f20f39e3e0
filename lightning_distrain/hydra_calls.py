"""The calls that Hydra 1.4 and OmegaConf 2.4 want in another form than Hydra 1.3 and OmegaConf 2.3.

Each warns of the other's form. Hydra 1.4 also wants to be told which targets a config may call.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import hydra.utils
from omegaconf import OmegaConf

_whitelist: Callable[..., Any] | None = getattr(hydra.utils, "execution_whitelist", None)

VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if _whitelist is None else {}
"""The keywords for ``hydra.main`` and ``hydra.initialize`` that choose the defaults of Hydra 1.3 and later."""


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    is_renamed = "replace" in inspect.signature(OmegaConf.register_resolver).parameters
    register: Any = OmegaConf.register_resolver if is_renamed else OmegaConf.register_new_resolver
    register(name, resolver, replace=True)


def allowing(targets: Iterable[str], only: bool = False) -> AbstractContextManager[Any]:
    """Return a context in which a config may call these targets, and unless ``only``, those that it already may."""
    return nullcontext() if _whitelist is None else _whitelist(list(targets), reset=only)


def allowing_any_log_handler() -> AbstractContextManager[Any]:
    """Return a context for ``hydra.main``, which sets up logging before we can read the config that names handlers."""
    return nullcontext() if _whitelist is None else _whitelist(vars(hydra.utils)["UNSAFE_DISABLE_EXECUTION_CHECKS"])


def targets_in(config: object) -> Iterator[str]:
    """Yield each ``_target_`` of a config that is in plain containers."""
    if isinstance(config, Mapping):
        if isinstance(target := config.get("_target_"), str):
            yield target
        config = list(config.values())
    for each in config if isinstance(config, list) else ():
        yield from targets_in(each)
