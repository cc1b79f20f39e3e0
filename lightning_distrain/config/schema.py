"""The Hydra schema of the ``distributed`` group, derived from ``DistributedConfig``."""

from dataclasses import MISSING, field, fields, make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore

from lightning_distrain import hydra_calls
from lightning_distrain.compression import COMPRESSORS, settings_of
from lightning_distrain.config import DistributedConfig
from lightning_distrain.config.model_parallel import KINDS, parse_parallelism
from lightning_distrain.config.presets import PRESETS
from lightning_distrain.parsing import parse_flag


def _permissive(source: type) -> type:
    """Copy a dataclass with all fields typed ``Any``: OmegaConf refuses most unions, and overrides if it is frozen."""
    entries = [
        (setting.name, Any, field(default=setting.default))
        if setting.default_factory is MISSING
        else (setting.name, Any, field(default_factory=_permissive(type(setting.default_factory()))))
        for setting in fields(source)
    ]
    return make_dataclass(source.__name__, entries)


def _default_compression(auto_tune: object, parallelism: object) -> bool | None:
    """Return True, or None if ``auto_tune`` is to choose the compression or there is only one replica."""
    return (
        None if parse_flag("auto_tune", auto_tune) or parse_parallelism("parallelism", parallelism) in KINDS else True
    )


def register_schema() -> None:
    """Register ``distributed: distrain`` with Hydra, and the groups of compressors and presets under it."""
    hydra_calls.register_resolver("distrain.default_compression", _default_compression)
    store = ConfigStore.instance()
    store.store(group="distributed", name="distrain", node=_permissive(DistributedConfig))
    for name, settings in PRESETS.items():
        store.store(group="distributed/preset", name=name, node=settings, package="distributed")
    for name, compressor in COMPRESSORS.items():
        store.store(group="distributed/compressor", name=name, node={"name": name, **settings_of(compressor, "???")})
