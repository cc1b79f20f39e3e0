"""Makes the strategies known to Lightning, under both of its import names."""

from importlib import import_module
from importlib.util import find_spec

from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry

from lightning_distrain.cluster.environment import DistrainEnvironment
from lightning_distrain.strategies.fabric import DistrainFabricStrategy
from lightning_distrain.strategies.trainer import DistrainStrategy

NAME = "distrain"
_DESCRIPTION = "Data-parallel training with lightning_distrain"


def register_strategies() -> None:
    STRATEGY_REGISTRY.register(NAME, DistrainFabricStrategy, description=_DESCRIPTION, override=True)
    StrategyRegistry.register(NAME, DistrainStrategy, description=_DESCRIPTION, override=True)
    if find_spec("pytorch_lightning") is not None:
        # A copy of the same code with classes of its own, whose isinstance checks virtual subclasses pass.
        strategies = import_module("pytorch_lightning.strategies")
        strategies.ParallelStrategy.register(DistrainStrategy)
        strategies.StrategyRegistry.register(NAME, DistrainStrategy, description=_DESCRIPTION, override=True)
        import_module("pytorch_lightning.plugins.environments").ClusterEnvironment.register(DistrainEnvironment)
