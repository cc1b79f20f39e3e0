"""Saves and loads the dictionary that a hand-written loop has given to ``restore``."""

import copy
import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_flatten, tree_leaves

from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.training import files
from lightning_distrain.training.compiled_keys import with_keys_of
from lightning_distrain.training.registry import parameters_of


class LoopState:
    """The loop's own entries: schedulers, running averages, counters.

    The modules, optimizers and loaders that have been set up are saved anyway, so their entries are passed over.
    """

    def __init__(
        self, entries: dict[str, Any], modules: list[nn.Module], optimizers: list[Optimizer], loaders: Iterable[Any]
    ) -> None:
        self._entries, self._modules, self._optimizers, self._loaders = entries, modules, optimizers, loaders

    def check(self) -> None:
        """Raise now for an entry that could be saved but not loaded again, as nothing is ever unpickled."""
        for key, value in self.state_dict().items():
            if isinstance(self._entries[key], nn.Module):
                continue
            buffer = io.BytesIO()
            try:
                torch.save({key: value}, buffer)
                files.load(io.BytesIO(buffer.getvalue()))
                continue
            except pickle.UnpicklingError:
                unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))
            except Exception as error:
                unsafe = [str(error)]
            if unsafe := unsafe or [type(value).__name__]:
                raise ConfigurationError(
                    f"restore cannot keep state[{key!r}], which holds {', '.join(unsafe)}. Use plain data, tensors, or "
                    "an object with state_dict and load_state_dict.",
                    on_all_workers=True,
                )

    def numbers(self) -> dict[str, int | float]:
        return {key: value for key, value in self._entries.items() if type(value) in (int, float)}

    def schedulers(self) -> dict[str, LRScheduler]:
        found = {key: each for key, each in self._entries.items() if isinstance(each, LRScheduler)}
        return {key: each for key, each in found.items() if hasattr(each, "last_epoch")}

    def objects(self) -> dict[str, Any]:
        """Return the state of the entries that are tensors or objects, except for those that an optimizer trains."""
        trained = {id(each) for optimizer in self._optimizers for each in parameters_of(optimizer)}

        def is_own(value: Any) -> bool:
            if isinstance(value, nn.Module):
                return trained.isdisjoint(map(id, value.parameters())) or not self._is_set_up(value)
            return _follows_steps(value) and not self._is_set_up(value)

        return _states_of({key: value for key, value in self._entries.items() if is_own(value)})

    def state_dict(self) -> dict[str, Any]:
        return _states_of({key: value for key, value in self._entries.items() if not self._is_set_up(value)})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """``saved`` stays as it is, so that it can be loaded again."""
        for key, value in saved.items():
            present = self._entries.get(key)
            if isinstance(present, nn.Module):
                present.load_state_dict(with_keys_of(present, value))
            elif present is not None and _is_stateful(present):
                present.load_state_dict(copy.deepcopy(value))
            elif _fits(present, value):
                for own, saved_leaf in zip(tree_leaves(present), tree_leaves(value), strict=True):
                    own.data.copy_(saved_leaf)
            elif isinstance(present, list) and isinstance(value, list):
                present[:] = copy.deepcopy(value)
            else:
                self._entries[key] = copy.deepcopy(value)

    def check_covered(self, saved: dict[str, Any]) -> None:
        stateful = (key for key, value in self._entries.items() if _is_stateful(value) and not self._is_set_up(value))
        if missing := [key for key in stateful if key not in saved]:
            raise CheckpointError(
                f"The saved state has no entry {missing[0]!r}, which the script has given to restore."
            )

    def entries_of_format_1(self, schedulers: dict[str, Any], epoch: int | None) -> dict[str, Any]:
        """Such a checkpoint has the schedulers by optimizer and class, and of the loop's own values only the epoch."""
        found = {} if epoch is None or "epoch" not in self._entries else {"epoch": epoch}
        for key, value in self._entries.items():
            groups = getattr(getattr(value, "optimizer", None), "param_groups", None)
            for index, optimizer in enumerate(self._optimizers):
                if groups is optimizer.param_groups and (name := f"{index}:{type(value).__qualname__}") in schedulers:
                    found[key] = schedulers[name]
        if missing := [key for key in self.state_dict() if key not in found]:
            log.warning(f"The checkpoint was saved without restore, so these entries keep their values: {missing}.")
        return found

    def _is_set_up(self, value: Any) -> bool:
        """Fabric hands out wrappers of its own."""
        if isinstance(value, nn.Module):
            known = {id(each) for module in self._modules for each in (*module.parameters(), *module.buffers())}
            tensors = (*value.parameters(), *value.buffers())
            return bool(tensors) and all(id(each) in known for each in tensors)
        if isinstance(value, Optimizer):
            return any(value.param_groups is each.param_groups for each in self._optimizers)
        return any(getattr(value, "_dataloader", value) is each for each in self._loaders)


def _states_of(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value.state_dict() if _is_stateful(value) else value for key, value in entries.items()}


def _follows_steps(value: object) -> bool:
    leaves = tree_leaves(value)
    return _is_stateful(value) or (bool(leaves) and all(isinstance(each, Tensor) for each in leaves))


def _fits(present: object, saved: object) -> bool:
    """Whether both are the same structure of tensors. Those are filled in place, as the loop may refer to them."""
    (ours, structure), (theirs, other) = tree_flatten(present), tree_flatten(saved)
    pairs = zip(ours, theirs, strict=False)
    are_alike = all(
        isinstance(one, Tensor) and isinstance(two, Tensor) and one.shape == two.shape for one, two in pairs
    )
    return bool(ours) and structure == other and are_alike


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
