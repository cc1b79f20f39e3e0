"""Refuses torch's own ways of exchanging gradients on a module whose gradients this package exchanges."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.replicate import DDP as Replicated
from torch.distributed._composable.replicate_with_fsdp import ReplicateModule
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.hooks import watchers_of
from lightning_distrain.patching import Patches

_DDP = (
    "torch's DistributedDataParallel",
    "Remove that wrapper. torch's `replicate` adds one, and so does the `prepare` of Accelerate's own Accelerator.",
)
_FSDP = (
    "torch's FSDP, fully_shard or replicate",
    "Remove that, and set parallelism='sharded' to shard the model. Only with that setting may you call fully_shard "
    "yourself, before the model is set up.",
)


def check_holds_none(module: nn.Module, may_be_sharded: bool) -> None:
    """Raise if torch exchanges gradients of the module. With ``may_be_sharded``, we take over from ``fully_shard``."""
    for each in module.modules():
        if isinstance(each, DistributedDataParallel | Replicated):
            raise _refusal(*_DDP)
        # The mark is also on the layers of a sharded module that is not given.
        is_sharded = getattr(each, "_is_fsdp_managed_module", False)
        if isinstance(each, FullyShardedDataParallel | ReplicateModule) or (is_sharded and not may_be_sharded):
            raise _refusal(*_FSDP)


def refuse_later_ones(patches: Patches) -> None:
    """Patch torch's classes to raise if they are given a parameter whose gradient we exchange."""
    patches.add(DistributedDataParallel, "__init__", _init_ddp)
    # For one that was made before ours, around a module of which we were given a part.
    patches.add(DistributedDataParallel, "_pre_forward", _before_ddp_forward)
    patches.add(FullyShardedDataParallel, "__init__", _init_fsdp)
    patches.add(FSDPState, "init", _init_fully_shard)


def _init_ddp(original: Callable[..., None], wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    _check_unwatched([module], _DDP)
    original(wrapper, module, *args, **kwargs)


def _before_ddp_forward(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        _check_unwatched([wrapper.module], _DDP)
    return original(wrapper, *args, **kwargs)


def _init_fsdp(original: Callable[..., None], wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    _check_unwatched([module], _FSDP)
    original(wrapper, module, *args, **kwargs)


def _init_fully_shard(
    original: Callable[..., None], state: object, modules: Iterable[nn.Module], *args: Any, **kwargs: Any
) -> None:
    _check_unwatched(modules, _FSDP)
    original(state, modules, *args, **kwargs)


def _check_unwatched(modules: Iterable[nn.Module], texts: tuple[str, str]) -> None:
    if any(each.requires_grad and watchers_of(each) for module in modules for each in module.parameters()):
        raise _refusal(*texts)


def _refusal(kind: str, advice: str) -> ConfigurationError:
    return ConfigurationError(
        f"This module is wrapped in {kind} as well, which would send every gradient a second time. {advice}",
        on_all_workers=True,
    )
