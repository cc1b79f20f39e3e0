"""Makes the strategies known to Lightning, under both of its import names."""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_distrain.config.presets import PRESETS
from lightning_distrain.frontends.lightning import reuse
from lightning_distrain.frontends.lightning.environment import DistrainEnvironment
from lightning_distrain.frontends.lightning.fabric import DistrainFabricStrategy
from lightning_distrain.frontends.lightning.trainer import DistrainStrategy
from lightning_distrain.patching import replace_method

NAMES: dict[str, dict[str, Any]] = {
    "distrain": {},
    "distrain_auto": {"auto_tune": True},
    "distrain_compressed": {"gradient_compression": True},
    **{f"distrain_{preset}": settings for preset, settings in PRESETS.items()},
}
_DESCRIPTION = "Data-parallel training with lightning_distrain"
_STANDALONE = "pytorch_lightning"


def register_strategies() -> None:
    _register(STRATEGY_REGISTRY, DistrainFabricStrategy)
    _register(StrategyRegistry, DistrainStrategy)
    DDPStrategy.register(DistrainStrategy)  # Trainer accepts a compiled module only from a few classes.
    if _STANDALONE in sys.modules:
        _register_with_standalone(sys.modules[_STANDALONE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


def _register(registry: Any, strategy: type) -> None:
    for name, settings in NAMES.items():
        registry.register(name, strategy, description=_DESCRIPTION, override=True, **settings)


def _register_with_standalone(package: Any) -> None:
    """Register with ``pytorch_lightning``, whose classes are separate copies, so ours become virtual subclasses."""
    package.strategies.DDPStrategy.register(DistrainStrategy)
    _register(package.strategies.StrategyRegistry, DistrainStrategy)
    import_module(f"{_STANDALONE}.plugins.environments").ClusterEnvironment.register(DistrainEnvironment)
    reuse.patch_holders(only_if_begun=True)


class _RegisterOnImport(MetaPathFinder):
    """Registers with ``pytorch_lightning`` when that is imported, and then removes itself.

    Its registry exists only from then on, and importing it ourselves would take over ``lightning``'s loggers.
    """

    _is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _STANDALONE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False

        def execute(original: Any, module: Any) -> None:
            original(module)
            if module.__name__ == _STANDALONE and self in sys.meta_path:
                sys.meta_path.remove(self)
                undo()
                _register_with_standalone(module)

        if spec is not None and spec.loader is not None:
            undo = replace_method(spec.loader, "exec_module", execute)
        return spec
