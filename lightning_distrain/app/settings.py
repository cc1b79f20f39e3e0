"""Builds objects from Hydra's config, with a clear error for each mistake."""

import argparse
import inspect
import pydoc
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import lightning.pytorch as pl
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_distrain import hydra_calls
from lightning_distrain.config import DistributedConfig, resolve_config
from lightning_distrain.errors import ConfigurationError, DistrainError
from lightning_distrain.membership.placement import Request, place
from lightning_distrain.parsing import check_keys, is_none, parse_count, parse_flag, suggest

Built = TypeVar("Built")
_DEFAULT_WORKERS = 2
_TOP_KEYS = ("distributed", "model", "data", "trainer", "seed", "resume_from")
_TRAINER_PARAMETERS = inspect.signature(pl.Trainer).parameters
_TRAINER_KEYS = [name for name in _TRAINER_PARAMETERS if name != "strategy"]
_DATA_OF_MODEL = {"text": "text", "vision": "fashion_mnist"}
_OPEN_KEYS = ("distributed.compressor.", "distributed.model_parallel.plan.")
_NAME = re.compile(r"[\w-]+")
_GROUPS = ("distributed", "distributed/compressor", "distributed/preset", "model", "data", "trainer")


def check_overrides(arguments: list[str], config_module: str) -> None:
    """Reject a misspelt key or option, and suggest the nearest. Hydra would advise adding the typo with a ``+``."""
    if any(argument.startswith("-") and argument not in ("-m", "--multirun") for argument in arguments):
        return  # The config may come from elsewhere.
    overrides = [argument.partition("=")[::2] for argument in arguments if "=" in argument]
    with initialize_config_module(config_module, **hydra_calls.VERSION_BASE):
        loader = GlobalHydra.instance().config_loader()
        choices = [(key, value) for key, value in overrides if key.lstrip("+") in _GROUPS and _NAME.fullmatch(value)]
        for key, value in choices:
            options = loader.get_group_options(key.lstrip("+"))
            if value not in (*options, "null"):
                raise ConfigurationError(f"{key}={value} is not one of: {', '.join(options)}.{suggest(value, options)}")
        try:
            known = list(_dotted_keys(compose("config", [f"{key}={value}" for key, value in choices])))
        except HydraException:
            return
    swept = {key for key, value in overrides if key in _GROUPS and not _NAME.fullmatch(value)}
    for key, _ in overrides:
        group, _, name = key.partition(".")
        is_hydras = key.startswith(("+", "~", "hydra")) or "@" in key
        if is_hydras or key in (*known, *_GROUPS) or group in swept or key.startswith(_OPEN_KEYS):
            continue
        if group == "trainer" and name in _TRAINER_KEYS:
            raise ConfigurationError(f"{key} is not in the config yet. Add it as +{key}=...")
        hint = suggest(key, [*known, *(f"trainer.{each}" for each in _TRAINER_KEYS)])
        raise ConfigurationError(f"There is no setting {key!r}.{hint} To add a new one, write +{key}=...")


def check_config_file(arguments: list[str]) -> None:
    """Reject a user's config file that is misnamed or unreadable. Hydra would not find it, or show a traceback."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--cfg", "-c")  # Otherwise -c would match the start of -cd, -cp and -cn.
    given = parser.parse_known_args(arguments)[0]
    if given.config_dir is None:
        return
    named = given.config_dir / given.config_name
    if named.is_file() and named.suffix != ".yaml":
        raise ConfigurationError(f"Rename {named}: a config file's name must end in .yaml, in lower case.")
    if (file := named if named.is_file() else named.with_name(f"{named.name}.yaml")).is_file():
        try:
            OmegaConf.load(file)
        except UnicodeError as error:
            raise ConfigurationError(f"{file} is not UTF-8 ({error}). Save it as that.") from None
        except (YAMLError, OSError, OmegaConfBaseException) as error:
            raise ConfigurationError(f"{file} is not valid YAML: {error}") from None


def append_overrides(argv: list[str], overrides: list[str]) -> None:
    """Insert ``overrides`` after the last one in ``argv``. Hydra needs them adjacent, and a key's last one wins."""
    last = max((index for index, argument in enumerate(argv) if "=" in argument and argument[0] != "-"), default=0)
    argv[last + 1 : last + 1] = overrides


def check_job(cfg: DictConfig) -> None:
    check_keys(cfg, _TOP_KEYS, "The config")
    if absent := [key for key in _TOP_KEYS if key not in cfg.keys()]:  # noqa: SIM118 - `in cfg` skips missing values
        raise ConfigurationError(f"The config has no {absent[0]}. Start your file with: defaults: [config, _self_]")
    if missing := explained("config", lambda: sorted(OmegaConf.missing_keys(cfg))):
        raise ConfigurationError(f"{missing[0]} needs a value.")
    choices = HydraConfig.get().runtime.choices
    model, data = choices.get("model"), choices.get("data")
    if model in _DATA_OF_MODEL and data in _DATA_OF_MODEL.values() and data != _DATA_OF_MODEL[model]:
        raise ConfigurationError(
            f"model={model} goes with data={_DATA_OF_MODEL[model]}, not data={data}. Set both of them."
        )


def targets(cfg: DictConfig) -> list[str]:
    """Return the classes and functions that the config names."""
    return list(hydra_calls.targets_in(explained("config", lambda: OmegaConf.to_container(cfg, resolve=True))))


def trainer_options(cfg: DictConfig) -> dict[str, Any]:
    check_keys(cfg.trainer, _TRAINER_KEYS, "trainer")
    if "default_root_dir" in cfg.trainer:
        raise ConfigurationError("trainer.default_root_dir would move nothing. Set the job's folder as hydra.run.dir.")
    options: dict[str, Any] = explained("trainer", lambda: instantiate(cfg.trainer, _convert_="all"))
    options = {name: _trainer_value(name, value) for name, value in options.items()}
    for name in ("max_steps", "max_epochs"):
        if options.get(name) not in (None, -1):
            options[name] = parse_count(f"trainer.{name}", options[name])
    return options


def _trainer_value(name: str, value: Any) -> Any:
    """Turn words such as ``no`` and ``None`` into values. Hydra leaves them as text, which Trainer takes for true."""
    if not isinstance(value, str):
        return value
    if is_none(value):
        return None
    annotation = _TRAINER_PARAMETERS[name].annotation
    kinds = get_args(annotation) or (annotation,)
    takes_flag = bool in kinds and not (name == "deterministic" and value == "warn")
    return parse_flag(f"trainer.{name}", value) if takes_flag else value


def distributed_config(cfg: DictConfig, trainer: Mapping[str, Any]) -> DistributedConfig:
    """Build the ``DistributedConfig``. A CPU job on one host gets two workers, unless something sets the number."""
    values: Any = explained("distributed", lambda: OmegaConf.to_container(cfg.distributed, resolve=True))
    config = resolve_config(values)
    unsaid = config.num_workers is None and config.device_ids is None and trainer.get("devices", "auto") == "auto"
    if unsaid and trainer.get("num_nodes", 1) == 1 and trainer.get("accelerator") == "cpu":
        placement = place(Request())
        if placement.started_by is None and not placement.spans_hosts:
            return resolve_config(config, num_workers=_DEFAULT_WORKERS)
    return config


def build(cfg: DictConfig, group: str, kind: type[Built]) -> Built:
    node = cfg[group]
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise ConfigurationError(f"{group} needs a _target_: the class or function that makes it.")
    try:
        target: Any = pydoc.locate(str(node._target_))
    except pydoc.ErrorDuringImport as error:
        raise error.value or error from None
    if not callable(target):
        raise ConfigurationError(f"{group}._target_={node._target_} names no class or function that can be imported.")
    parameters = inspect.signature(target).parameters
    if not any(entry.kind is entry.VAR_KEYWORD for entry in parameters.values()):
        check_keys([key for key in node if not str(key).startswith("_")], parameters, f"{group} ({node._target_})")
    # Plain containers: a DictConfig among the hyperparameters would stop a checkpoint from loading with weights_only.
    built = explained(group, lambda: instantiate(node, _convert_="all"))
    if not isinstance(built, kind):
        raise ConfigurationError(f"{group}._target_={node._target_} gives no {kind.__name__}.")
    return built


def explained(group: str, make: Callable[[], Built]) -> Built:
    """Call ``make``, and turn an error about a setting into a ``ConfigurationError``. Others keep their traceback."""
    try:
        return make()
    except Exception as error:
        cause = error.__cause__ if isinstance(error, HydraException) and error.__cause__ else error
        if isinstance(cause, DistrainError):
            raise cause from None
        is_complaint = isinstance(cause, ImportError | OmegaConfBaseException) or group == "trainer"
        if not is_complaint:
            raise cause from None
        raise ConfigurationError(f"{group}: {cause}") from cause


def _dotted_keys(node: DictConfig, prefix: str = "") -> Iterator[str]:
    for key, value in node.items_ex(resolve=False):
        yield f"{prefix}{key!s}"
        if isinstance(value, DictConfig):
            yield from _dotted_keys(value, f"{prefix}{key!s}.")
