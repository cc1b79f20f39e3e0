"""Refuses the settings, ours and Hugging Face's, that cannot take effect in this front end."""

import os
from typing import Any

from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, str_to_bool

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError

_OTHER_ENGINES = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
_LEAVE_OUT = "Leave it out."
_ONLY_DATA_PARALLEL = "Every worker holds the whole model."
_TRAINING_ARGUMENTS = {
    "auto_find_batch_size": "Each worker would start again on its own. Set the batch size.",
    "average_tokens_across_devices": "Every token counts equally, on whichever worker it is. " + _LEAVE_OUT,
    "ddp_backend": "Give with_distrain a backend.",
    "ddp_timeout": 'Give with_distrain timeouts={"collective": seconds}.',
    "deepspeed": _ONLY_DATA_PARALLEL,
    "enable_jit_checkpoint": "With min_workers, all workers write a checkpoint on SIGTERM.",
    "fsdp": _ONLY_DATA_PARALLEL,
}


def check_config(config: DistributedConfig) -> None:
    if config.parallelism != "data":
        raise _refusal(f"parallelism={config.parallelism}", "Use Lightning's Trainer, Fabric or a plain loop for it.")
    if config.sync_strategy == "asynchronous":
        raise _refusal("sync_strategy=asynchronous", "Use sync_frequency alone, for local steps.")
    if config.gradient_accumulation_steps is not None:
        raise _refusal("Our gradient_accumulation_steps", "Give it to TrainingArguments or to the Accelerator.")
    if config.telemetry.log_every:
        raise _refusal("telemetry.log_every", "Call get_metrics() and log the result yourself.")


def check_class(cls: type) -> None:
    """Raise for TRL's other trainers. They keep batches between passes, or compute their loss from others' metrics."""
    of_trl = [each.__name__ for each in cls.__mro__ if each.__module__.startswith("trl.") and each.__name__[0] != "_"]
    if unknown := [name for name in of_trl if name not in _TRL_TRAINERS]:
        raise ConfigurationError(
            f"Of TRL's trainers, with_distrain takes {', '.join(_TRL_TRAINERS)}, not {unknown[0]}."
        )


def check_training_arguments(args: Any, config: DistributedConfig) -> None:
    if getattr(args, "precompute_ref_log_probs", False) and config.min_workers is not None:
        raise _refusal("precompute_ref_log_probs with min_workers", "A lost worker would put its results out of order.")
    for name, way_out in _TRAINING_ARGUMENTS.items():
        if (value := getattr(args, name, None)) is not None and (value or None) != (getattr(type(args), name) or None):
            raise _refusal(f"{name}={value!r}", way_out)
    if (strategy := getattr(args, "train_sampling_strategy", None)) == "batch_rebalance":
        raise _refusal(f"train_sampling_strategy={strategy!r}", "Use 'group_by_length'.")


def check_no_other_engine(arguments: dict[str, Any]) -> None:
    """Raise if an ``Accelerator`` with these arguments would hand the model to another library."""
    for name, variable in _OTHER_ENGINES.items():
        if arguments.get(name) is not None or str_to_bool(os.environ.get(variable, "false")):
            raise _refusal(variable if arguments.get(name) is None else name, _ONLY_DATA_PARALLEL)


def check_accelerator(accelerator: Accelerator) -> None:
    if accelerator.dispatch_batches:
        raise _refusal("dispatch_batches=True", "Every worker reads the data itself. " + _LEAVE_OUT)
    if isinstance(accelerator.init_handler, InitProcessGroupKwargs):
        raise _refusal("InitProcessGroupKwargs", "Give with_distrain a backend or timeouts.")
    if isinstance(accelerator.ddp_handler, DistributedDataParallelKwargs):
        # Unused parameters work by default here, so a script may say either.
        for name in accelerator.ddp_handler.to_kwargs().keys() - {"find_unused_parameters"}:
            raise _refusal(f"The DDP setting {name}", "torch's DistributedDataParallel is not used. " + _LEAVE_OUT)
        if accelerator.ddp_handler.comm_hook != DistributedDataParallelKwargs.comm_hook:
            raise _refusal("The DDP setting comm_hook", "Give with_distrain a compressor.")


def _refusal(subject: str, way_out: str) -> ConfigurationError:
    return ConfigurationError(f"{subject} cannot take effect under with_distrain. {way_out}", on_all_workers=True)
