"""The settings of a job, their Hydra schema and the presets."""

from lightning_distrain.config.distributed import (
    COMPRESSION_FIELDS,
    MAX_WORKERS,
    DistributedConfig,
    Timeouts,
    compressor_for,
    leaves_compression,
    leaves_frequency,
    rate_multiplier,
    recovery_for,
    resolve_config,
    takes_local_steps,
)

__all__ = [
    "COMPRESSION_FIELDS",
    "MAX_WORKERS",
    "DistributedConfig",
    "Timeouts",
    "compressor_for",
    "leaves_compression",
    "leaves_frequency",
    "rate_multiplier",
    "recovery_for",
    "resolve_config",
    "takes_local_steps",
]
