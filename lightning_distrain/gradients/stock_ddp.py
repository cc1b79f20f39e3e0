"""Refuses torch's ``DistributedDataParallel`` on a module whose gradients this package exchanges."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.hooks import is_watched


def check_holds_none(module: nn.Module) -> None:
    if any(isinstance(each, DistributedDataParallel) for each in module.modules()):
        raise _refusal()


def check_runs_in_none(module: nn.Module) -> None:
    """Raise if this forward pass is part of that of a wrapper around ``module``, which was made before ours."""
    outer = DistributedDataParallel._get_active_ddp_module()
    if outer is not None and module in outer.modules():
        raise _refusal()


def checked_init(
    original: Callable[..., None], wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Replace the constructor of torch's wrapper."""
    if any(map(is_watched, module.parameters())):
        raise _refusal()
    original(wrapper, module, *args, **kwargs)


def _refusal() -> ConfigurationError:
    return ConfigurationError(
        "This module is wrapped in torch's DistributedDataParallel as well, which would send every gradient a second "
        "time, uncompressed. Remove that wrapper. Accelerate's `prepare` adds one, so do not give it the model.",
        on_all_workers=True,
    )
