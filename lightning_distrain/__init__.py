"""Data-parallel training for PyTorch Lightning and Fabric. Importing it registers the strategy ``"distrain"``."""

from lightning_distrain.cluster.elastic.script import wait_if_spare as _wait_if_spare
from lightning_distrain.cluster.environment import DistrainEnvironment
from lightning_distrain.cluster.launcher import follow_launching_worker as _follow_launching_worker
from lightning_distrain.cluster.seeds import inherit as _inherit_seeds
from lightning_distrain.comm.executor import ParallelExecutor
from lightning_distrain.compression import Compressor
from lightning_distrain.config import DistributedConfig
from lightning_distrain.schema import register_schema as _register_schema
from lightning_distrain.strategies.fabric import DistrainFabricStrategy
from lightning_distrain.strategies.registration import register_strategies as _register_strategies
from lightning_distrain.strategies.trainer import DistrainStrategy
from lightning_distrain.telemetry.metrics import TrainingMetrics
from lightning_distrain.telemetry.report import ProfilingReport
from lightning_distrain.training.coordinator import DistributedTrainer
from lightning_distrain.training.data_parallel import DistributedDataParallel
from lightning_distrain.training.parts.folder import export_checkpoint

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
]

_follow_launching_worker()
_wait_if_spare()
_inherit_seeds()
_register_schema()
_register_strategies()
