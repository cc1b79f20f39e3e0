"""Data-parallel training for PyTorch Lightning and Fabric. Importing it registers the strategy ``"distrain"``."""

from lightning_distrain.compression import Compressor
from lightning_distrain.config import DistributedConfig
from lightning_distrain.config.schema import register_schema as _register_schema
from lightning_distrain.frontends.huggingface.subclass import with_distrain
from lightning_distrain.frontends.lightning.environment import DistrainEnvironment
from lightning_distrain.frontends.lightning.fabric import DistrainFabricStrategy
from lightning_distrain.frontends.lightning.registration import register_strategies as _register_strategies
from lightning_distrain.frontends.lightning.trainer import DistrainStrategy
from lightning_distrain.frontends.plain.coordinator import DistributedTrainer
from lightning_distrain.frontends.plain.data_parallel import DistributedDataParallel
from lightning_distrain.frontends.plain.executor import ParallelExecutor
from lightning_distrain.launch.processes import follow_launching_worker as _follow_launching_worker
from lightning_distrain.launch.script import wait_if_spare as _wait_if_spare
from lightning_distrain.model_parallel.folder import export_checkpoint
from lightning_distrain.moved_modules import register_moved_modules as _register_moved_modules
from lightning_distrain.rng.seeds import inherit as _inherit_seeds
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport

__all__ = [
    "Compressor",
    "DistrainEnvironment",
    "DistrainFabricStrategy",
    "DistrainStrategy",
    "DistributedConfig",
    "DistributedDataParallel",
    "DistributedTrainer",
    "ParallelExecutor",
    "ProfilingReport",
    "TrainingMetrics",
    "export_checkpoint",
    "with_distrain",
]

_follow_launching_worker()
_wait_if_spare()
_inherit_seeds()
_register_moved_modules()
_register_schema()
_register_strategies()
