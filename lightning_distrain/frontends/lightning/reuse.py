"""Lets one strategy object serve several Trainers or Fabrics, which Lightning refuses once it has filled it in.

The first gets the object itself. Each later one gets a new strategy with the same settings.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_distrain.patching import replace_function

Class = TypeVar("Class", bound=type)

_HOLDERS = (
    ("lightning.fabric.fabric", "Fabric", "_strategy"),
    ("lightning.pytorch.trainer.connectors.accelerator_connector", "_AcceleratorConnector", "strategy"),
    ("pytorch_lightning.trainer.connectors.accelerator_connector", "_AcceleratorConnector", "strategy"),
)
"""The classes that take a ``strategy``: the module, the class and the attribute that keeps it."""
_PLUGINS = ("_accelerator", "_checkpoint_io", "_parallel_devices", "_precision", "_precision_plugin")
_FOLLOWING = (
    "device_mesh did_update enable_profiling executor get_gpu_count get_metrics get_profiling_report handle_failure "
    "is_stand_in_batch job_step pipeline_loss restore set_batch_weight staleness sync_parameters"
)
_patched: set[type] = set()


class Lineage:
    """What the strategies that stem from one object of the user's have in common."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.latest = given
        """The strategy that ``given`` answers for."""
        self.plugins: dict[str, Any] = {}
        """What the user had assigned to ``given`` before Lightning did."""
        self.holder: Callable[[], Any] = lambda: None
        """Returns the object through which the first Trainer or Fabric refers to ``given``."""


def latest(strategy: Any) -> Any:
    """Return the strategy that this one answers for: itself, unless it is the user's object and has been reused."""
    lineage = strategy._lineage
    return lineage.latest if strategy is lineage.given else strategy


def note_run(strategy: Any, trains: bool) -> None:
    """Make the user's object answer for ``strategy``. A run that only evaluates does not displace an earlier one."""
    lineage = strategy._lineage
    if trains or not lineage.latest._has_run:
        lineage.latest = strategy
    strategy._has_run = True


def follows_latest(strategy_class: Class) -> Class:
    """Make the members that this package adds to a strategy act on ``latest(strategy)``."""

    def following(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def member(self: Any, *args: Any, **kwargs: Any) -> Any:
            return function(latest(self), *args, **kwargs)

        return member

    for name in _FOLLOWING.split():
        if isinstance(found := getattr(strategy_class, name, None), property) and found.fget is not None:
            setattr(strategy_class, name, property(following(found.fget)))
        elif callable(found):
            setattr(strategy_class, name, following(found))
    return strategy_class


def patch_holders(only_if_begun: bool = False) -> None:
    """Patch the constructors of those of Lightning's classes that are imported and not patched yet."""
    if only_if_begun and not _patched:
        return
    for module, name, attribute in _HOLDERS:
        holder_class = getattr(sys.modules.get(module), name, None)
        if holder_class is not None and holder_class not in _patched:
            _patched.add(holder_class)
            replace_function(holder_class, "__init__", functools.partial(_construct, attribute))


def _construct(attribute: str, original: Callable[..., None], holder: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(getattr(kwargs.get("strategy"), "_lineage", None), Lineage):
        kwargs["strategy"] = _strategy_for(holder, attribute, kwargs["strategy"])
    original(holder, *args, **kwargs)


def _strategy_for(holder: Any, attribute: str, strategy: Any) -> Any:
    lineage = strategy._lineage
    if not strategy._is_filled_in:
        names = (*_PLUGINS, "cluster_environment")
        lineage.plugins = {name: value for name, value in vars(strategy).items() if name in names}
        lineage.holder = weakref.ref(holder)
        return strategy
    if getattr(first := lineage.holder(), attribute, None) is lineage.given:
        # The user's object will answer for others, so the first Trainer gets another handle on the same attributes.
        handle = object.__new__(type(strategy))
        handle.__dict__ = vars(lineage.given)
        setattr(first, attribute, handle)
    new = copy.copy(strategy)
    new._empty()
    vars(new).update(lineage.plugins, _lineage=lineage, _wants_profile=latest(strategy)._wants_profile)
    return new
