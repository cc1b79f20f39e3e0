"""The settings that must be the same on all workers."""

import numbers
from dataclasses import fields, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_distrain.comm.agreement import first_difference
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import COMPRESSION_FIELDS, DistributedConfig, compressor_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.registry import inner_optimizers

_MAY_DIFFER = ("num_workers", "device_ids", "batch_size_per_worker", "timeouts", "telemetry")
_NOT_OF_THE_RULE = ("params", "param_names", "foreach", "fused", "capturable")


def shared_settings(config: DistributedConfig) -> list[str]:
    folder = config.recovery.resume_folder and "each host's own"
    values = vars(config) | {"recovery": replace(config.recovery, resume_folder=folder)}
    names = [setting.name for setting in fields(config) if setting.name not in _MAY_DIFFER + COMPRESSION_FIELDS]
    return [f"{name}={values[name]}" for name in names] + [f"compressor={compressor_for(config)!r}"]


def optimizer_settings(optimizer: Optimizer) -> list[str]:
    """Describe the optimizer's class and hyperparameters, without those that only choose an implementation."""
    name = type(optimizer).__name__
    lines = [f"the optimizer {name}"]
    for number, group in enumerate(optimizer.param_groups):
        place = f"{name}'s parameter group {number}"
        lines += [f"{key}={_text(group[key])} in {place}" for key in sorted(group) if key not in _NOT_OF_THE_RULE]
    return lines + [line for inner in inner_optimizers(optimizer) for line in optimizer_settings(inner)]


def check_same_settings(comm: Communicator, lines: list[str], label: str = "the comparison of settings") -> None:
    if difference := first_difference(comm, label, lines):
        raise ConfigurationError(f"The workers' settings differ: {difference}.", on_all_workers=True)


def _text(value: Any) -> str:
    """Format a value for comparison. Numbers are rounded, as processors may compute a first rate differently."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return f"{float(value):.7g}"
    return type(value).__name__
