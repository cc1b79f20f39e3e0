"""``DistributedConfig``: every setting of a job, validated when it is made."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, Self

from lightning_distrain.compression import (
    CompressionSchedule,
    Compressor,
    ThresholdCompressor,
    build_compressor,
    default_compressor,
)
from lightning_distrain.config.local_steps import POLICY_READS, LocalSteps, takes_effect
from lightning_distrain.config.model_parallel import ModelParallel, parse_parallelism
from lightning_distrain.config.recovery import MAX_WORKERS_WITH_RECOVERY, Recovery, host_range
from lightning_distrain.config.telemetry import Telemetry
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import (
    as_number,
    check_keys,
    parse_choice,
    parse_count,
    parse_fields,
    parse_positive,
)

MAX_WORKERS = 4096
COMPRESSION_FIELDS = ("gradient_compression", "compressor", "compression_threshold")
_MAX_TIMEOUT = 30 * 24 * 3600.0
_BACKENDS = ("auto", "cpu", "gpu", "mixed", "gloo", "nccl", "mpi")
_TOPOLOGIES = ("all_reduce", "hierarchical", "parameter_server")


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """Deadlines, in seconds."""

    startup: float = 300.0
    """The time for all workers to arrive."""

    collective: float = 600.0
    """The time for one collective, including the wait for the slowest worker."""

    def __post_init__(self) -> None:
        parse = partial(parse_positive, maximum=_MAX_TIMEOUT)
        parse_fields(self, Timeouts, "timeouts.", startup=parse, collective=parse)


@dataclass(frozen=True, kw_only=True)
class DistributedConfig:
    """The settings of a distributed job. With none set, the result is that of one process on the combined batch.

    The config is validated when it is made, and cannot be changed afterwards. All fields are keyword-only.

    Raises:
        ValueError: If a setting is unknown, has a bad value, or cannot take effect together with the others.

    Example:
        >>> config = DistributedConfig(num_workers=4, gradient_compression=True, timeouts={"collective": 60})
        >>> trainer = L.Trainer(strategy=DistrainStrategy(config))
    """

    num_workers: int | None = None
    """Processes in the whole job. None: what Trainer, Fabric or the launcher says."""

    backend: str = "auto"
    """``cpu`` or ``gloo``; ``gpu`` or ``nccl``; ``mixed`` (each tensor on its device's backend); ``mpi``."""

    sync_strategy: str = "all_reduce"
    """``all_reduce``, ``hierarchical``, ``parameter_server`` or ``asynchronous``."""

    batch_size_per_worker: int | None = None
    """Replaces the training loader's batch size."""

    sync_frequency: int | None = None
    """Optimizer steps between synchronisations. Above 1, workers step alone and exchange weight changes."""

    lr_scaling: str | float = "none"
    """Multiplies the learning rate by the worker count (``linear``), its square root (``sqrt``), or a number."""

    gradient_compression: bool | None = None
    """Whether to compress. True alone selects the default compressor. A compressor or a threshold implies True."""

    compression_threshold: float | None = None
    """Selects the threshold compressor: entries of smaller magnitude wait in the residual."""

    max_grad_norm: float | None = None
    """Clips the L2 norm of the averaged gradient that an optimizer is about to apply."""

    warmup_steps: int = 0
    """Update t (from 0) of each optimizer runs at ``min(1, (t + 1) / warmup_steps)`` of the scaled rate."""

    device_ids: Sequence[int] | None = None
    """The accelerator indices to use on each host."""

    gradient_accumulation_steps: int | None = None
    """Micro-batches per update: their weighted mean, communicated once."""

    find_unused_parameters: bool = True
    """True: a missing gradient counts as zero on that worker. False: it is an error that names the parameter."""

    compressor: str | Mapping[str, Any] | Compressor | None = None
    """A name, a mapping with ``name`` (or Hydra's ``_target_``) and settings, or a ``Compressor``."""

    compression_schedule: CompressionSchedule = field(default_factory=CompressionSchedule)
    """When compression starts. Takes a mapping, such as ``{"start": 100, "ramp": 300}``."""

    local_steps: LocalSteps = field(default_factory=LocalSteps)
    """The settings of local steps and asynchronous training. Takes a mapping, such as ``{"start": 100}``."""

    shared_memory: bool | None = None
    """Whether CPU workers on one host use shared memory. None: if they can. True: it is an error if they cannot."""

    min_workers: int | None = None
    """The fewest live workers with which training goes on. None: any loss ends the job, unless NNODES is a range."""

    auto_tune: bool = False
    """Measures the link and the step time, and chooses whichever of compression and ``sync_frequency`` is unset."""

    parallelism: str = "data"
    """``sharded``, ``tensor`` or ``pipeline`` split the model over all workers; ``hybrid`` over each group of them."""

    model_parallel: ModelParallel = field(default_factory=ModelParallel)
    """How the model is split. Takes a mapping, such as ``{"plan": {"up": "colwise", "down": "rowwise"}}``."""

    telemetry: Telemetry = field(default_factory=Telemetry)
    """Logging the metrics, and profiling. Takes a mapping, such as ``{"profile_folder": "profile"}``."""

    recovery: Recovery = field(default_factory=Recovery)
    """With ``min_workers``: the heartbeat, replacing workers, and resuming. Takes a mapping."""

    timeouts: Timeouts = field(default_factory=Timeouts)
    """Deadlines. Takes a mapping, such as ``{"collective": 60}``."""

    def __new__(cls, *args: object, **settings: object) -> Self:
        _check_none_misplaced(settings)
        check_keys(settings, [setting.name for setting in fields(cls)], cls.__name__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        parse_fields(
            self,
            DistributedConfig,
            num_workers=partial(parse_count, maximum=MAX_WORKERS),
            backend=_parse_backend,
            sync_strategy=partial(
                parse_choice, choices=(*_TOPOLOGIES, *POLICY_READS), aliases={"async": "asynchronous"}
            ),
            lr_scaling=_parse_lr_scaling,
            device_ids=_parse_device_ids,
            compressor=_parse_compressor,
            min_workers=partial(parse_count, maximum=MAX_WORKERS_WITH_RECOVERY),
            parallelism=parse_parallelism,
        )
        self._check_compression()
        self.local_steps.check(self.sync_strategy, self.sync_frequency or 1, leaves_frequency(self))
        self._check_recovery()
        self._check_auto_tune()
        self.model_parallel.check(self.parallelism)
        if self.parallelism != "data":
            self._check_parallelism()

    def _check_parallelism(self) -> None:
        between_replicas = {
            "compression": compressor_for(self) is not None,
            "sync_frequency": (self.sync_frequency or 1) > 1,
            f"sync_strategy={self.sync_strategy}": self.sync_strategy == "parameter_server",
            "min_workers": self.min_workers is not None,
        }
        given = [name for name, is_given in between_replicas.items() if is_given]
        if given and self.parallelism != "hybrid":
            raise ConfigurationError(
                f"{given[0]} acts between replicas, and "
                f"parallelism={self.parallelism} has only one. Use parallelism=hybrid, or leave it out."
            )
        if self.sync_strategy == "hierarchical":
            problem = "sync_strategy=hierarchical: under hybrid, a group takes the place of its host"
        elif self.sync_strategy == "asynchronous":
            problem = "sync_strategy=asynchronous, which deals batches to single workers"
        elif self.auto_tune:
            problem = "auto_tune, whose cost model is for whole replicas"
        elif self.recovery.max_restarts:
            problem = "recovery.max_restarts: a lost replica is not replaced until the job is resumed"
        elif self.recovery.resume_folder is not None and self.model_parallel.distributed_checkpoint:
            problem = "both recovery.resume_folder, which looks for files, and model_parallel.distributed_checkpoint"
        else:
            return
        raise ConfigurationError(f"parallelism={self.parallelism} does not work with {problem}.")

    def _check_auto_tune(self) -> None:
        if self.auto_tune and not takes_effect("auto_tune", self.sync_strategy):
            raise ConfigurationError(
                f"auto_tune cannot take effect with sync_strategy={self.sync_strategy}, which cannot change its "
                "settings in mid-run."
            )
        if self.auto_tune and not leaves_compression(self) and not leaves_frequency(self):
            raise ConfigurationError(
                "auto_tune has nothing to choose: both compression and sync_frequency are set. Unset one of them."
            )

    def _check_recovery(self) -> None:
        if host_range() is not None and self.parallelism != "data":
            raise ConfigurationError(f"NNODES=MIN:MAX needs parallelism=data: a {self.parallelism} model cannot grow.")
        if host_range() is not None and self.min_workers is None:
            object.__setattr__(self, "min_workers", 1)
        if self.min_workers is None and self.recovery != Recovery():
            raise ConfigurationError("recovery is set, but it needs min_workers: the fewest workers to go on with.")
        if self.min_workers is not None and self.backend == "mpi":
            raise ConfigurationError(
                "min_workers cannot take effect with backend=mpi, whose groups cannot be replaced."
            )
        if self.min_workers is not None and (self.num_workers or 1) > MAX_WORKERS_WITH_RECOVERY:
            raise ConfigurationError(
                f"min_workers is for up to {MAX_WORKERS_WITH_RECOVERY} workers, and num_workers={self.num_workers}."
            )
        if self.min_workers is not None and self.min_workers > (self.num_workers or self.min_workers):
            raise ConfigurationError(f"min_workers={self.min_workers} is more than num_workers={self.num_workers}.")

    def _check_compression(self) -> None:
        chosen = [name for name in ("compression_threshold", "compressor") if getattr(self, name) is not None]
        if chosen and self.gradient_compression is False:
            raise ConfigurationError(
                f"{chosen[0]} turns compression on, but gradient_compression is false. Remove one of the two."
            )
        compressor = compressor_for(self)
        if compressor is not None and not takes_effect("compression", self.sync_strategy):
            raise ConfigurationError(f"Compression cannot take effect with sync_strategy={self.sync_strategy}.")
        if compressor is None and self.compression_schedule != CompressionSchedule():
            raise ConfigurationError("compression_schedule is set, but compression is off. Set gradient_compression.")
        if compressor is not None and self.compression_schedule.ramp and compressor.gentler() is None:
            raise ConfigurationError(
                f"compression_schedule.ramp cannot take effect: {compressor!r} has no gentler setting to start from."
            )


def _check_none_misplaced(names: Iterable[str]) -> None:
    """Raise for a name that belongs to a group of settings, or to Lightning, and say what to write."""
    groups: dict[str, Any] = {
        each.name: each.default_factory for each in fields(DistributedConfig) if is_dataclass(each.default_factory)
    }
    places = {part.name: f"{name}={{{part.name!r}: ...}}" for name, kind in groups.items() for part in fields(kind)}
    places["devices"] = "num_workers, or give devices to Lightning's Trainer or Fabric"
    for name in (places.keys() & names) - {each.name for each in fields(DistributedConfig)}:
        raise ConfigurationError(f"DistributedConfig has no setting {name!r}. Write {places[name]}.")


def resolve_config(config: DistributedConfig | Mapping[str, Any] | None, **overrides: Any) -> DistributedConfig:
    """Return a config made from an object or a mapping (such as a Hydra node), with ``overrides`` applied."""
    if isinstance(config, DistributedConfig):
        return replace(config, **overrides) if overrides else config
    if config is not None and not isinstance(config, Mapping):
        raise ConfigurationError(f"config must be a DistributedConfig or a mapping, got {type(config).__name__}.")
    return DistributedConfig(**{**(config or {}), **overrides})


def compressor_for(config: DistributedConfig) -> Compressor | None:
    if config.compression_threshold is not None:
        if config.compressor not in (None, {"name": "threshold"}):
            raise ConfigurationError(
                f"compression_threshold selects the threshold compressor, but compressor is {config.compressor!r}. "
                "Remove one of the two."
            )
        return ThresholdCompressor(config.compression_threshold)
    if config.compressor is not None:
        return build_compressor(config.compressor)
    return default_compressor() if config.gradient_compression else None


def recovery_for(config: DistributedConfig) -> Recovery:
    """Return the recovery settings, with no restarts for a split model: its replicas cannot join a running job."""
    return config.recovery if config.parallelism == "data" else replace(config.recovery, max_restarts=0)


def rate_multiplier(config: DistributedConfig, replicas: int) -> float:
    if isinstance(config.lr_scaling, str):
        return {"none": 1.0, "linear": float(replicas), "sqrt": math.sqrt(replicas)}[config.lr_scaling]
    return config.lr_scaling


def takes_local_steps(config: DistributedConfig) -> bool:
    return (config.sync_frequency or 1) > 1 or config.sync_strategy in POLICY_READS


def leaves_compression(config: DistributedConfig) -> bool:
    """Return whether the config leaves the choice of compression to ``auto_tune``."""
    return config.auto_tune and config.gradient_compression is None and compressor_for(config) is None


def leaves_frequency(config: DistributedConfig) -> bool:
    return config.auto_tune and config.sync_frequency is None


def _parse_backend(name: str, value: object) -> str:
    choice = parse_choice(name, value, _BACKENDS)
    return {"gloo": "cpu", "nccl": "gpu"}.get(choice, choice)


def _parse_lr_scaling(name: str, value: object) -> str | float:
    if as_number(value) is not None:
        return parse_positive(name, value)
    # YAML reads a bare `None`, `null` or `off` as no value.
    choice = "none" if value is None or value is False else value
    return parse_choice(name, choice, ("none", "linear", "sqrt"), {"square_root": "sqrt"})


def _parse_device_ids(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.strip("[]() ,").split(",")
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        raise ConfigurationError(f"{name} must be a list of device indices, such as [0, 1], got {value!r}.")
    ids = tuple(parse_count(f"each of {name}", index, minimum=0) for index in value)
    if not ids or len(set(ids)) != len(ids):
        raise ConfigurationError(f"{name} must name at least one device and none twice, got {list(ids)}.")
    return ids


def _parse_compressor(name: str, value: object) -> Mapping[str, Any] | Compressor:
    if isinstance(value, Compressor):
        return value
    if isinstance(value, str):
        value = {"name": value}
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{name} must be a name, a mapping or a Compressor instance, got {value!r}.")
    return {key: entry.lower() if key == "name" and isinstance(entry, str) else entry for key, entry in value.items()}
