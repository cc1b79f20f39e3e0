"""Saves and loads the dictionary that a hand-written loop has given to ``restore``."""

import copy
import io
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves

from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.training.compiled_keys import with_keys_of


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
            try:
                torch.save(value, buffer := io.BytesIO())
                unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))
            except Exception as error:
                unsafe = [str(error)]
            if unsafe := [name for name in unsafe if not name.startswith("numpy.")]:
                raise ConfigurationError(
                    f"restore cannot keep state[{key!r}], which holds {', '.join(unsafe)}. Use plain data, tensors, or "
                    "an object with state_dict and load_state_dict.",
                    on_all_workers=True,
                )

    def counters(self) -> dict[str, int]:
        return {key: value for key, value in self._entries.items() if type(value) is int}

    def state_dict(self, objects_only: bool = False) -> dict[str, Any]:
        """``objects_only`` leaves out plain numbers, texts and lists, in which a loop keeps its statistics."""
        own = {key: value for key, value in self._entries.items() if not self._is_set_up(value)}
        own = {key: value for key, value in own.items() if not objects_only or _follows_steps(value)}
        return {key: value.state_dict() if _is_stateful(value) else value for key, value in own.items()}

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
            return all(id(each) in known for each in (*value.parameters(), *value.buffers()))
        if isinstance(value, Optimizer):
            return any(value.param_groups is each.param_groups for each in self._optimizers)
        return any(getattr(value, "_dataloader", value) is each for each in self._loaders)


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
