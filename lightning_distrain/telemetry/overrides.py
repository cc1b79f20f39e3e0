"""Converts a config to the cost model's ``Setting``, and a ``Setting`` to the changes that a user would make."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from hydra.core.hydra_config import HydraConfig

from lightning_distrain.compression.registry import DEFAULT
from lightning_distrain.config import COMPRESSION_FIELDS, DistributedConfig, compressor_for, leaves_compression
from lightning_distrain.config.local_steps import LocalSteps
from lightning_distrain.telemetry.costs import Codec, Setting

FREQUENCY_FIELDS = ("sync_frequency", "local_steps")


def setting_of(config: DistributedConfig, codec: Codec) -> Setting:
    local = config.local_steps
    is_hierarchical = config.sync_strategy == "hierarchical"
    return Setting(codec, config.sync_frequency or 1, local.overlap, local.fragments, is_hierarchical)


def compression_of(codec: Codec) -> dict[str, Any]:
    compressor = None if codec.compressor == DEFAULT else codec.compressor
    return dict(zip(COMPRESSION_FIELDS, (codec.compressor is not None, compressor, None), strict=True))


def frequency_of(setting: Setting, config: DistributedConfig) -> dict[str, Any]:
    """Return the setting's ``FREQUENCY_FIELDS``, keeping the user's outer optimizer if there are still local steps."""
    has_local_steps = setting.period > 1 or config.sync_strategy == "asynchronous"
    timed = replace(config.local_steps, overlap=setting.overlap, fragments=setting.fragments)
    local = given_in(timed) if has_local_steps else {}
    return dict(zip(FREQUENCY_FIELDS, (setting.period, local), strict=True))


def given_in(settings: LocalSteps) -> dict[str, Any]:
    return {key: value for key, value in asdict(settings).items() if value != getattr(LocalSteps, key)}


def settings_for(setting: Setting, config: DistributedConfig) -> dict[str, Any]:
    """Return the fields of ``config`` that must change to get ``setting``, with their new values."""
    settings: dict[str, Any] = {"auto_tune": False}
    if setting.is_hierarchical:
        settings["sync_strategy"] = "hierarchical"
    if setting.codec.compressor is None:
        settings["compression_schedule"] = {}
    # Without auto_tune, a config may have another default.
    is_off_anyway = not (setting.codec.compressor or compressor_for(config) or leaves_compression(config))
    if not setting.codec.is_the_users and not is_off_anyway:
        settings |= compression_of(setting.codec)
    if setting.period > 1 or config.sync_frequency is not None or config.local_steps != LocalSteps():
        settings |= frequency_of(setting, config)
    return changed(config, settings)


def changed(config: DistributedConfig, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from those of ``config``."""
    return {name: value for name, value in settings.items() if _leaves(config, name, value)}


def as_overrides(config: DistributedConfig, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return ``settings`` as Hydra overrides, to put after those that made ``config``."""
    leaves = (leaf for name, value in settings.items() for leaf in _leaves(config, name, value))
    return tuple(f"distributed.{key}={_text(value)}" for key, value in leaves)


def as_written(config: DistributedConfig, settings: Mapping[str, Any]) -> str:
    """Return ``settings`` as the user would write them: as overrides under Hydra, and otherwise as keywords."""
    if HydraConfig.initialized():
        return for_a_shell(as_overrides(config, settings))
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def for_a_shell(overrides: tuple[str, ...]) -> str:
    return shlex.join(overrides)


def _leaves(config: DistributedConfig, name: str, value: Any) -> list[tuple[str, Any]]:
    present = getattr(config, name)
    if is_dataclass(present) and not isinstance(present, type) and name != "compressor":
        wanted = asdict(type(present)(**value))
        return [(f"{name}.{key}", each) for key, each in wanted.items() if each != getattr(present, key)]
    if value == present:
        return []
    # Hydra would merge a mapping into the one that is there.
    return [(name, None)] * (isinstance(value, Mapping) and present is not None) + [(name, value)]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_text(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value).lower()
