"""Keeps the users' pickles loadable after a module has moved.

A pickle, such as a whole model or a config in a checkpoint's hyperparameters, names each class by its module.
"""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    "cluster.layout": "membership.layout",
    "local_settings": "config.local_steps",
    "parallel_settings": "config.model_parallel",
    "recovery_settings": "config.recovery",
    "sync.asynchronous.gate": "local_sgd.asynchronous.staleness",
    "telemetry_settings": "config.telemetry",
    "training.data_parallel": "frontends.plain.data_parallel",
    "training.local.anchors": "local_sgd.anchors",
}


def register_moved_modules() -> None:
    """Make each moved module importable under its old name."""
    for old, new in _MOVED.items():
        name = f"{__package__}.{old}"
        sys.modules[name] = import_module(f"{__package__}.{new}")
        while name := name.rpartition(".")[0]:
            sys.modules.setdefault(name, ModuleType(name))
