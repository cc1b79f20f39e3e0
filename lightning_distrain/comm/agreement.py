"""Refuses a job whose workers were given different settings or checkpoints, and names what differs."""

import itertools
import numbers
import zlib
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import outline
from lightning_distrain.config import COMPRESSION_FIELDS, DistributedConfig, compressor_for
from lightning_distrain.errors import CheckpointError, ConfigurationError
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


def check_same_clipping(comm: Communicator, clipping: str | None) -> None:
    """A worker that has not clipped yet, as after a batch without a loss, is left out."""
    if comm.world_size == 1:
        return
    by_rank = zip(comm.ranks, comm.all_gather_object("the comparison of clipping", clipping), strict=True)
    ranks = {text: rank for rank, text in reversed(list(by_rank)) if text is not None}
    if len(ranks) > 1:
        places = ", and ".join(f"worker {rank} has {text}" for text, rank in reversed(ranks.items()))
        raise ConfigurationError(f"The workers' clipping differs: {places}.", on_all_workers=True)


def describe_checkpoint(checkpoint: Mapping[str, Any]) -> str:
    """Describe a checkpoint by its content, as its path may differ between hosts."""
    step = f" of step {checkpoint['global_step']}" if "global_step" in checkpoint else ""
    return f"a checkpoint{step} with the checksum {outline(checkpoint):08x}"


def check_same_checkpoint(comm: Communicator, description: str) -> None:
    if difference := first_difference(comm, "the comparison of the checkpoints that were resumed", [description]):
        raise CheckpointError(
            f"The workers resume from different checkpoints: {difference}. Give every host the same file.",
            on_all_workers=True,
        )


def first_difference(comm: Communicator, label: str, lines: list[str]) -> str | None:
    """Say how the first worker whose ``lines`` are not worker 0's differs from it. Every worker must call it."""
    digests = comm.all_gather_object(label, zlib.crc32("\n".join(lines).encode()))
    rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if rank is None:
        return None
    texts = comm.all_gather_object(label, lines if comm.rank in (0, rank) else [])
    pairs = itertools.zip_longest(texts[0], texts[rank], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"worker 0 has {first} where worker {rank} has {other}"


def _text(value: Any) -> str:
    """Numbers are rounded, because unlike processors may compute a schedule's first rate differently."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return f"{float(value):.7g}"
    return type(value).__name__
