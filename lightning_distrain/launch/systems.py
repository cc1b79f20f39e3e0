"""Refuses what works only on Linux, before any worker starts."""

import os
import sys

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.placement import Placement


def check(config: DistributedConfig, placement: Placement) -> None:
    """Raise if this job needs Linux, and this is another system."""
    if sys.platform == "linux":
        return
    if placement.spans_hosts:
        problem = (
            "A job on several hosts needs Linux: elsewhere its ports cannot be closed to strangers, and gloo uses "
            "another transport. Train on this host alone"
        )
    elif config.min_workers is not None and not placement.is_alone:
        problem = (
            "min_workers with several workers needs Linux: elsewhere gloo cannot be woken from its wait for a lost "
            "worker. Leave min_workers out"
        )
    else:
        return
    raise ConfigurationError(f"{problem}, or use {_linux_here()}.", on_all_workers=True)


def check_forking() -> None:
    """Raise if this system cannot fork the workers of a notebook."""
    if not hasattr(os, "fork"):
        raise ConfigurationError(
            "In a notebook the workers are forks, which this system cannot make. "
            f"Use one worker, a script, or {_linux_here()}."
        )


def _linux_here() -> str:
    return "WSL 2" if sys.platform == "win32" else "a Linux container"
