"""``with_distrain``: makes a Hugging Face ``Trainer`` or ``Accelerator`` class train through this package."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from lightning_distrain.config import DistributedConfig, resolve_config
from lightning_distrain.errors import ConfigurationError

Class = TypeVar("Class", bound=type)


def with_distrain(cls: Class, config: DistributedConfig | Mapping[str, Any] | None = None, **settings: Any) -> Class:
    """Return a subclass of ``cls`` that trains on several workers with these settings.

    Call it before the script makes its ``TrainingArguments`` or its ``Accelerator``. The workers start at that point.

    Args:
        cls: ``transformers.Trainer``, ``accelerate.Accelerator``, or a subclass of one, such as TRL's ``SFTTrainer``.
        config: A ``DistributedConfig`` or a mapping of its fields.
        settings: Fields of ``DistributedConfig``, which override those of ``config``.

    Raises:
        ValueError: If a setting is invalid or cannot take effect, or if Accelerate has been set up already.

    Example:
        .. code-block:: python

            Trainer = with_distrain(Trainer, num_workers=4, gradient_compression=True)
            Trainer(model, TrainingArguments("output"), train_dataset=dataset).train()
    """
    resolved = resolve_config(config, **settings)
    base: type
    if _is_subclass(cls, "transformers.trainer", "Trainer"):
        from lightning_distrain.frontends.huggingface.trainer import DistrainTrainer as base
    elif _is_subclass(cls, "accelerate.accelerator", "Accelerator"):
        from lightning_distrain.frontends.huggingface.accelerator import DistrainAccelerator as base
    else:
        raise ConfigurationError(
            f"with_distrain takes the class transformers.Trainer or accelerate.Accelerator, or a subclass, got {cls!r}."
        )
    from lightning_distrain.frontends.huggingface import options
    from lightning_distrain.frontends.huggingface.worker import Worker

    options.check_class(cls)
    # Ours comes last, so that it replaces only what the class inherits from Hugging Face's own.
    bases = (base,) if issubclass(base, cls) else (cls,) if issubclass(cls, base) else (cls, base)
    return cast(Class, type(cls.__name__, bases, {"_worker": Worker(resolved), "__module__": cls.__module__}))


def _is_subclass(cls: object, module: str, name: str) -> bool:
    return isinstance(cls, type) and issubclass(cls, getattr(sys.modules.get(module), name, ()))
