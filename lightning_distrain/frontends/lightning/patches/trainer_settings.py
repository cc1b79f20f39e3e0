"""Checks the Trainer's own arguments against the config, and says which of them all workers must share."""

from typing import Any

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends.lightning.patches import loaders
from lightning_distrain.frontends.lightning.patches.split import check_trainer

_SHARED = (
    "max_steps max_epochs min_steps min_epochs accumulate_grad_batches gradient_clip_val limit_train_batches "
    "limit_val_batches val_check_interval check_val_every_n_epoch num_sanity_val_steps "
    "reload_dataloaders_every_n_epochs"
)


def shared(trainer: Any) -> list[str]:
    """Describe the arguments that decide what a step computes, or when the workers meet."""
    values = {name: getattr(trainer, name, None) for name in _SHARED.split()}
    values["gradient_clip_val"] = float(trainer.gradient_clip_val or 0)
    values["gradient_clip_algorithm"] = getattr(trainer.gradient_clip_algorithm, "value", "norm")
    values["use_distributed_sampler"] = loaders.wants_sharding(trainer)
    return [f"Trainer({name}={value})" for name, value in values.items()]


def check(trainer: Any, config: DistributedConfig) -> None:
    """Refuse a Trainer that contradicts the config, and give it the config's accumulation."""
    if config.max_grad_norm is not None and trainer.gradient_clip_val:
        raise ConfigurationError(
            f"Clipping is set twice: max_grad_norm={config.max_grad_norm:g} and "
            f"Trainer(gradient_clip_val={trainer.gradient_clip_val}). Remove one of the two.",
            on_all_workers=True,
        )
    if config.parallelism != "data":
        check_trainer(trainer, config.model_parallel.kind(config.parallelism))
    if config.sync_strategy == "asynchronous":
        _check_asynchronous(trainer)
    steps = config.gradient_accumulation_steps
    if steps is not None and trainer.accumulate_grad_batches not in (1, steps):
        raise ConfigurationError(
            f"gradient_accumulation_steps={steps} contradicts "
            f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}). Remove one of the two.",
            on_all_workers=True,
        )
    if steps is not None and trainer.lightning_module.automatic_optimization:
        trainer.accumulate_grad_batches = steps


def _check_asynchronous(trainer: Any) -> None:
    if not trainer.lightning_module.automatic_optimization:
        cause = "manual optimization, whose steps and schedulers would differ between workers. Use Fabric"
    elif trainer.strategy._layer_sync is not None:
        cause = "sync_batchnorm, which makes the workers wait for each other in every step"
    elif not loaders.wants_sharding(trainer):
        cause = "use_distributed_sampler=False: it deals the batches out itself"
    else:
        return
    raise ConfigurationError(f"sync_strategy=asynchronous does not work with {cause}.", on_all_workers=True)
