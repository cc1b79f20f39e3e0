"""Small wrappers around Lightning's private functions and attributes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from lightning.fabric.utilities import distributed
from lightning.fabric.utilities import optimizer as optimizer_utilities
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_distrain.data.loader import altered, batch_size_of_loader, with_sampler
from lightning_distrain.patching import replace_method


# Looked up when called, so that the package imports and ``check_lightning`` can say what is missing.
def sync_on_group(*args: Any, **kwargs: Any) -> Any:
    return distributed._sync_ddp(*args, **kwargs)


def gather_on_group(*args: Any, **kwargs: Any) -> Any:
    return distributed._all_gather_ddp_if_available(*args, **kwargs)


def optimizers_to_device(optimizers: list[Optimizer], device: torch.device) -> None:
    optimizer_utilities._optimizers_to_device(optimizers, device)


def patch(undo: ExitStack, owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Make ``owner.name(...)`` call ``replacement(original, ...)`` until ``undo`` closes."""
    undo.callback(replace_method(owner, name, replacement))


def package_of(instance: object) -> str:
    standalone = any(base.__module__.startswith("pytorch_lightning.") for base in type(instance).__mro__)
    return "pytorch_lightning" if standalone else "lightning.pytorch"


def module_beside(instance: object, name: str) -> ModuleType:
    return import_module(f"{package_of(instance)}.{name}")


def make_optimizers(module: Any) -> Any:
    return module_beside(module, "core.optimizer")._init_optimizers_and_lr_schedulers(module)


def set_optimizers(strategy: Any, optimizers: list[Optimizer]) -> None:
    wrapper = module_beside(strategy.lightning_module, "core.optimizer").LightningOptimizer
    strategy._optimizers = optimizers
    strategy._lightning_optimizers = [wrapper._to_lightning_optimizer(each, strategy) for each in optimizers]


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    unwrapped: Optimizer = optimizer._optimizer if hasattr(type(optimizer), "_to_lightning_optimizer") else optimizer
    return unwrapped


def apply_layer_sync(strategy: Any, undo: ExitStack) -> None:
    """Convert the model's layers for ``Trainer(sync_batchnorm=True)``, until ``undo`` closes."""
    if (layer_sync := strategy._layer_sync) is not None:
        strategy.model = layer_sync.apply(strategy.model)
        undo.callback(lambda: setattr(strategy, "model", layer_sync.revert(strategy.model)))


def wrap_saving(trainer: Any, replacement: Callable[..., None]) -> None:
    """Replace ``save_checkpoint`` for good, as it may be called after ``fit``."""
    if "save_checkpoint" not in vars(trainer):
        replace_method(trainer, "save_checkpoint", replacement)


def logger_kind(logger: object) -> str | None:
    """Return the name of the logger's Lightning class if that writes to a versioned folder, or else None."""
    bases = {base.__name__ for base in type(logger).__mro__}
    return next((kind for kind in ("CSVLogger", "TensorBoardLogger") if kind in bases), None)


def logger_folder(logger: Any) -> dict[str, Any]:
    known = {name: vars(logger)[name] for name in ("_root_dir", "_save_dir") if name in vars(logger)}
    return known | {"_version": logger.version}


def set_logger_folder(logger: Any, folder: dict[str, Any]) -> None:
    """Apply another worker's ``logger_folder``, and nothing else that its message may hold."""
    vars(logger).update({name: folder[name] for name in ("_root_dir", "_save_dir", "_version") if name in folder})


def logger_has_begun(logger: Any) -> bool:
    return logger._experiment is not None


@contextmanager
def ignoring(message: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=message)
        yield


def launches_nothing(function: Any) -> bool:
    """Return whether ``function`` is the placeholder that ``fabric.launch()`` passes on when it is given none."""
    return getattr(function.args[0], "__name__", None) == "_do_nothing"


class InjectedCount(int):
    """A worker count that marks a sampler as made by Fabric, which does not say whether it was asked to shard."""


def without_injected_sampler(loader: Any) -> tuple[Any, int | None]:
    """Return the loader as it was before Fabric gave it a padding sampler, and that sampler's seed."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", loader.sampler)
    is_fabrics = type(sampler) in (DistributedSampler, DistributedSamplerWrapper)
    if not is_fabrics or not isinstance(sampler.num_replicas, InjectedCount):
        return loader, None
    if isinstance(sampler, DistributedSamplerWrapper):
        original = sampler.dataset._sampler  # type: ignore[attr-defined]
    else:
        original = (RandomSampler if sampler.shuffle else SequentialSampler)(loader.dataset)
    if batches is None or batch_size_of_loader(loader) is not None:
        return with_sampler(loader, original), sampler.seed
    # Fabric has made this batch sampler anew, so it is ours to change.
    batches.sampler = original
    return altered(loader), sampler.seed
