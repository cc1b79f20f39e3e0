"""Reads settings as people write them in Python, YAML and on the command line."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, fields
from functools import partial
from typing import Any, get_args

import fsspec

from lightning_distrain.errors import ConfigurationError

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def fold(text: str) -> str:
    """Drop case and separators, so that "AllReduce", "all-reduce" and "all_reduce" compare equal."""
    return re.sub(r"[\s_-]", "", text).lower()


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the name in ``known`` nearest to ``word``, or "" if none is near."""
    spellings = {fold(name): name for name in known}
    nearest = difflib.get_close_matches(fold(word), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def check_keys(given: Iterable[object], known: Collection[str], owner: str) -> None:
    for key in given:
        if key not in known:
            hint = suggest(str(key), known) or f" Its settings are: {', '.join(known) or 'none'}."
            raise ConfigurationError(f"{owner} has no setting {key!r}.{hint}")


def parse_choice(name: str, value: object, choices: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    spellings = {fold(choice): choice for choice in choices} | {fold(k): v for k, v in (aliases or {}).items()}
    if isinstance(value, str) and fold(value) in spellings:
        return spellings[fold(value)]
    raise ConfigurationError(f"{name}={value!r} is not one of: {', '.join(choices)}.{suggest(str(value), choices)}")


def parse_flag(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ConfigurationError(f"{name} must be true or false, got {value!r}.")
    return _FLAGS[word]


def is_none(value: object) -> bool:
    """Return whether a setting is unset. On a command line and in YAML, ``None`` arrives as text."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null", "~"))


def parse_folder(name: str, value: object) -> str | None:
    """Return the path of a folder, which need not exist yet, or None if the setting is unset."""
    if is_none(value):
        return None
    if isinstance(value, str) and value.isalpha() and value.lower() in _FLAGS:
        raise ConfigurationError(
            f"{name} must be the path of a folder or null, got {value!r}. For that name, write ./{value}"
        )
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "://" in str(value):
        raise ConfigurationError(f"{name} must be the path of a folder, got {value!r}.")
    if os.path.isfile(os.path.expanduser(value)):
        raise ConfigurationError(f"{name} must be the path of a folder, but {value} is a file.")
    return os.fspath(value)


def parse_folder_or_url(name: str, value: object) -> str | None:
    """Parse a folder as ``parse_folder`` does, or an fsspec URL whose file system's package is installed."""
    if not isinstance(value, str) or "://" not in value:
        return parse_folder(name, value)
    try:
        fsspec.get_filesystem_class(value.partition("://")[0].rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise ConfigurationError(f"{name} is a URL that cannot be opened: {error}") from None
    return value.rstrip("/")


def as_number(value: object) -> float | None:
    """Return ``value`` as a float, or None if it is not a number. Text counts, as YAML 1.1 reads 1e-3 as text."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def parse_positive(name: str, value: object, maximum: float = math.inf) -> float:
    number = as_number(value)
    if number is None or not math.isfinite(number) or number <= 0:
        raise ConfigurationError(f"{name} must be a finite number above 0, got {value!r}.")
    if number > maximum:
        raise ConfigurationError(f"{name} must be at most {maximum:g}, got {value!r}.")
    return number


def parse_count(name: str, value: object, minimum: int = 1, maximum: int = 2**53) -> int:
    number = as_number(value)
    if number is None or not number.is_integer() or number < minimum:
        raise ConfigurationError(f"{name} must be a whole number, {minimum} or more, got {value!r}.")
    if number > maximum:
        raise ConfigurationError(f"{name} must be at most {maximum}, got {value!r}.")
    return int(number)


def parse_fields(settings: Any, kind: type, prefix: str = "", **parsers: Callable[[str, object], object]) -> None:
    """Replace each field of the frozen dataclass ``kind`` in ``settings`` by its parsed value.

    A field without one of the ``parsers`` is parsed by its type. A number must be above 0 unless 0 is its default.
    """
    for field in fields(kind):
        if (value := getattr(settings, field.name)) is not None or field.default is not None:
            parse = parsers.get(field.name) or _parser_for(field)
            object.__setattr__(settings, field.name, parse(prefix + field.name, value))


def _parser_for(field: Field[Any]) -> Callable[[str, object], object]:
    kind: Any = next(iter(get_args(field.type)), field.type)
    if kind is int:
        return partial(parse_count, minimum=int(field.default != 0))
    if kind is float:
        return parse_positive
    return parse_flag if kind is bool else partial(_parse_group, kind)


def _parse_group(kind: type, name: str, value: object) -> object:
    if isinstance(value, kind):
        return value
    known = [setting.name for setting in fields(kind)]
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{name} must be a mapping with some of the keys {', '.join(known)}, got {value!r}.")
    check_keys(value, known, name)
    return kind(**value)
