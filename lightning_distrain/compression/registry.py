"""The built-in compressors by name."""

import inspect
from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from lightning_distrain.compression.base import Compressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import check_keys, parse_choice

COMPRESSORS: dict[str, type[Compressor]] = {"quantize": QuantizeCompressor, "threshold": ThresholdCompressor}


def default_compressor() -> Compressor:
    return QuantizeCompressor()


def settings_of(compressor: type[Compressor], required: object = None) -> dict[str, Any]:
    """The constructor's settings with their defaults; ``required`` stands in where there is none."""
    parameters = inspect.signature(compressor).parameters.values()
    return {entry.name: required if entry.default is entry.empty else entry.default for entry in parameters}


def build_compressor(choice: str | Mapping[str, Any] | Compressor) -> Compressor:
    if isinstance(choice, Compressor):
        return choice
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    if "_target_" in settings:
        return _instantiate(settings)
    name = parse_choice("compressor", settings.pop("name", None), COMPRESSORS, {"quantise": "quantize"})
    defaults = settings_of(COMPRESSORS[name])
    check_keys(settings, defaults, f"The {name} compressor")
    return COMPRESSORS[name](**(defaults | settings))


def describe_compressor(compressor: Compressor) -> dict[str, Any]:
    """What a checkpoint stores. For a built-in compressor, ``build_compressor`` takes it back."""
    for name, built_in in COMPRESSORS.items():
        if type(compressor) is built_in:
            return {"name": name} | {setting: getattr(compressor, setting) for setting in settings_of(built_in)}
    return {"class": type(compressor).__qualname__}


def _instantiate(settings: dict[str, Any]) -> Compressor:
    try:
        compressor = instantiate(settings, _convert_="all")
    except InstantiationException as error:
        raise ConfigurationError(f"compressor: {error}") from error
    if not isinstance(compressor, Compressor):
        raise ConfigurationError(f"compressor._target_={settings['_target_']} does not give a Compressor.")
    return compressor
