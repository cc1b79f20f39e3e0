"""``ModelParallel``: the settings that go with ``parallelism``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_choice, parse_fields

KINDS = ("sharded", "tensor", "pipeline")
STYLES = ("colwise", "rowwise", "colwise_gathered", "rowwise_split")
_ALIASES = {"fsdp": "sharded", "tensor_parallel": "tensor", "pipeline_parallel": "pipeline"}
_ONLY_FOR = {"blocks": "sharded", "plan": "tensor"} | dict.fromkeys(
    ["split_points", "loss", "micro_batches"], "pipeline"
)


def parse_parallelism(name: str, value: object) -> str:
    return parse_choice(name, value, ("data", *KINDS, "hybrid"), _ALIASES)


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelParallel:
    """How one replica of the model is split over a group of workers."""

    inside: str | None = None
    """For ``hybrid``: ``sharded``, ``tensor`` or ``pipeline``. None: as the other settings imply, or ``sharded``."""

    group_size: int | None = None
    """For ``hybrid``: the number of workers that hold one replica. None: those of one host."""

    blocks: Sequence[str] | None = None
    """``sharded``: the modules that are gathered one at a time, by name pattern or class. None: the repeated layers."""

    plan: Mapping[str, Any] | None = None
    """``tensor``: a style, by name or as torch's ``ParallelStyle``, for each pattern of module names."""

    split_points: Sequence[str] | None = None
    """``pipeline``: the modules with which the second and later stages begin."""

    loss: str | Callable[..., Any] | None = None
    """``pipeline``: ``loss(output, targets)``, a mean over samples; or its dotted name."""

    micro_batches: int | None = None
    """``pipeline``: the most parts into which a batch is cut. None: one for each stage."""

    distributed_checkpoint: bool = False
    """Whether a checkpoint is a folder to which each worker writes its own part, instead of one ordinary file."""

    def __post_init__(self) -> None:
        parsers = {"blocks": _parse_names, "plan": _parse_plan, "split_points": _parse_names, "loss": _parse_loss}
        inside = partial(parse_choice, choices=KINDS, aliases=_ALIASES)
        parse_fields(self, ModelParallel, "model_parallel.", inside=inside, **parsers)

    def __repr__(self) -> str:
        """List the given settings without memory addresses, as the workers compare this text."""
        given = self._given()
        return f"ModelParallel({', '.join(f'{name}={_describe(getattr(self, name))}' for name in given)})"

    def kind(self, parallelism: str) -> str:
        """Return how a group splits the model: one of ``KINDS``, or ``data`` if it is not split."""
        if parallelism != "hybrid":
            return parallelism
        return self.inside or next((kind for name, kind in _ONLY_FOR.items() if getattr(self, name)), "sharded")

    def check(self, parallelism: str) -> None:
        given = self._given()
        kind = self.kind(parallelism)
        for name in given:
            wanted = "hybrid" if name in ("inside", "group_size") else _ONLY_FOR.get(name)
            if parallelism == "data" or wanted not in (None, parallelism, kind):
                actual = f"parallelism={parallelism}" + f" with {kind} inside" * (parallelism == "hybrid")
                raise ConfigurationError(
                    f"model_parallel.{name} is for {wanted or 'model'} parallelism, "
                    f"so it cannot take effect under {actual}."
                )
        if kind == "pipeline" and (missing := [name for name in ("split_points", "loss") if name not in given]):
            raise ConfigurationError(f"A pipeline needs model_parallel.{' and model_parallel.'.join(missing)}.")

    def _given(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]


def _parse_names(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.strip("[]() ,").split(",")
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    entries = [
        each.__name__ if isinstance(each, type) else str(each) if type(each) is int else each for each in entries
    ]
    names = tuple(each.strip() if isinstance(each, str) else "" for each in entries)
    if not names or not all(names) or len(set(names)) != len(names):
        raise ConfigurationError(f"{name} must name at least one module and none twice, got {value!r}.")
    return names


def _parse_plan(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not value:
        raise ConfigurationError(f"{name} must map module names to styles, such as {{'up': 'colwise'}}, got {value!r}.")
    is_torchs = {key: "ParallelStyle" in (base.__name__ for base in type(each).__mro__) for key, each in value.items()}
    return {
        str(key): style if is_torchs[key] else parse_choice(f"{name}[{key!r}]", style, STYLES)
        for key, style in value.items()
    }


def _parse_loss(name: str, value: object) -> object:
    if not (callable(value) or (isinstance(value, str) and value.strip())):
        raise ConfigurationError(f"{name} must be a function loss(output, targets) or its dotted name, got {value!r}.")
    return value.strip() if isinstance(value, str) else value


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return str({key: _describe(entry) for key, entry in value.items()})
    return str(value) if isinstance(value, str | int | tuple) else getattr(value, "__name__", type(value).__name__)
