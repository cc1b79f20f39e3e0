"""The built-in compressors by name."""

import inspect
import pydoc
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from lightning_distrain import hydra_calls
from lightning_distrain.compression.base import Compressor
from lightning_distrain.compression.built_in import BuiltIn
from lightning_distrain.compression.half import BFloat16Compressor, Float16Compressor
from lightning_distrain.compression.lowrank_quantize import LowRankQuantizeCompressor
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.randomk import RandomKCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor
from lightning_distrain.compression.topk import TopKCompressor
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import check_keys, parse_choice

_KINDS: list[type[BuiltIn]] = [
    QuantizeCompressor,
    LowRankQuantizeCompressor,
    Float16Compressor,
    BFloat16Compressor,
    TopKCompressor,
    RandomKCompressor,
    ThresholdCompressor,
    PowerSGDCompressor,
]
COMPRESSORS = {kind.name: kind for kind in _KINDS}
DEFAULT = {"name": "quantize", "bits": 2}
_ALIASES = {"quantise": "quantize", "half": "fp16", "float16": "fp16", "bfloat16": "bf16"}


def default_compressor() -> Compressor:
    return build_compressor(DEFAULT)


def settings_of(compressor: type[Compressor], required: object = None) -> dict[str, Any]:
    """Return the constructor's settings with their defaults, and ``required`` for those that have none."""
    parameters = inspect.signature(compressor).parameters.values()
    return {entry.name: required if entry.default is entry.empty else entry.default for entry in parameters}


def build_compressor(choice: str | Mapping[str, Any] | Compressor) -> Compressor:
    if isinstance(choice, Compressor):
        return choice
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    return _instantiate(settings) if "_target_" in settings else built_in_compressor(settings)


def built_in_compressor(description: Mapping[str, Any]) -> Compressor:
    """Build a compressor from its name and settings. It refuses ``_target_``, so it is safe for a checkpoint's data."""
    settings = dict(description)
    name = parse_choice("compressor", settings.pop("name", None), COMPRESSORS, _ALIASES)
    defaults = settings_of(COMPRESSORS[name])
    check_keys(settings, defaults, f"The {name} compressor")
    return COMPRESSORS[name](**(defaults | settings))


def describe_compressor(compressor: Compressor) -> dict[str, Any]:
    """Return the description that a checkpoint stores. ``built_in_compressor`` rebuilds a built-in one from it."""
    if isinstance(compressor, BuiltIn) and type(compressor) in _KINDS:
        return {"name": compressor.name} | compressor.settings()
    return {"class": type(compressor).__qualname__}


def _allowing_own_class(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """Let Hydra call a subclass of ``Compressor``. Whether it may call anything else is for the user's app to say."""
    targets = list(hydra_calls.targets_in(settings))
    with suppress(pydoc.ErrorDuringImport):  # Hydra reports it.
        if len(targets) == 1 and isinstance(kind := pydoc.locate(targets[0]), type) and issubclass(kind, Compressor):
            return hydra_calls.allowing(targets)
    return nullcontext()


def _instantiate(settings: dict[str, Any]) -> Compressor:
    try:
        with _allowing_own_class(settings):
            compressor = instantiate(settings, _convert_="all")
    except InstantiationException as error:
        raise ConfigurationError(f"compressor: {error}") from error
    if not isinstance(compressor, Compressor):
        raise ConfigurationError(f"compressor._target_={settings['_target_']} does not give a Compressor.")
    return compressor
