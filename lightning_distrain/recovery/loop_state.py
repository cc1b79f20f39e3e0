"""Saves and loads the dictionary that a hand-written loop has given to ``restore``."""

import copy
import io
import itertools
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_distrain.checkpoint import files
from lightning_distrain.checkpoint.compiled_keys import with_keys_of
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.gradients.registry import parameters_of
from lightning_distrain.log import log


class LoopState:
    """The loop's own entries: schedulers, running averages, counters.

    The modules, optimizers and loaders that have been set up are saved anyway, so their entries are passed over.
    """

    def __init__(
        self, entries: dict[str, Any], modules: list[nn.Module], optimizers: list[Optimizer], loaders: Iterable[Any]
    ) -> None:
        self._entries, self._modules, self._optimizers, self._loaders = entries, modules, optimizers, loaders

    def check(self) -> None:
        """Raise for an entry that could be saved but not loaded again, as loading unpickles no arbitrary objects."""
        for key, value in self.state_dict().items():
            if isinstance(self._entries[key], nn.Module):
                continue
            buffer = io.BytesIO()
            try:
                torch.save({key: value}, buffer)
                files.load(io.BytesIO(buffer.getvalue()))
                continue
            except pickle.UnpicklingError:
                unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue())))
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

    def scalars(self) -> dict[str, Any]:
        return {key: value for key, value in self._entries.items() if isinstance(value, int | float | Tensor)}

    def schedulers(self) -> dict[str, LRScheduler]:
        found = {key: each for key, each in self._entries.items() if isinstance(each, LRScheduler)}
        return {key: each for key, each in found.items() if hasattr(each, "last_epoch")}

    def histories(self) -> list[list[Any]]:
        return list(filter(_is_history, self._entries.values()))

    def objects(self) -> dict[str, Any]:
        """Return the state of the entries that are tensors, dicts or objects, unless an optimizer trains them."""
        trained = {id(each) for optimizer in self._optimizers for each in parameters_of(optimizer)}

        def is_own(value: Any) -> bool:
            if isinstance(value, nn.Module):
                return trained.isdisjoint(map(id, value.parameters())) or not self._is_set_up(value)
            is_object = _is_stateful(value) or isinstance(value, Tensor | dict | list)
            return is_object and not _is_history(value) and not self._is_set_up(value)

        return _states_of({key: value for key, value in self._entries.items() if is_own(value)})

    def state_dict(self) -> dict[str, Any]:
        return _states_of({key: value for key, value in self._entries.items() if not self._is_set_up(value)})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Fill the entries from ``saved``, which stays unchanged so that it can be loaded again."""
        for key, value in saved.items():
            self._entries[key] = _filled(self._entries.get(key), value)

    def check_covered(self, saved: dict[str, Any]) -> None:
        stateful = (key for key, value in self._entries.items() if _is_stateful(value) and not self._is_set_up(value))
        if missing := [key for key in stateful if key not in saved]:
            raise CheckpointError(
                f"The saved state has no entry {missing[0]!r}, which the script has given to restore."
            )

    def entries_of_format_1(self, schedulers: dict[str, Any], epoch: int | None) -> dict[str, Any]:
        """Return the entries of a format 1 checkpoint: its schedulers, stored by optimizer and class, and the epoch."""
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
        """Return whether ``value`` is a module, optimizer or loader that was set up, or Fabric's wrapper of one."""
        if isinstance(value, nn.Module):
            known = {id(each) for module in self._modules for each in (*module.parameters(), *module.buffers())}
            tensors = (*value.parameters(), *value.buffers())
            return bool(tensors) and all(id(each) in known for each in tensors)
        if isinstance(value, Optimizer):
            return any(value.param_groups is each.param_groups for each in self._optimizers)
        return any(getattr(value, "_dataloader", value) is each for each in self._loaders)


def _states_of(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value.state_dict() if _is_stateful(value) else value for key, value in entries.items()}


def _filled(present: Any, saved: Any) -> Any:
    """Return ``present`` with the saved content. It is changed in place if it can be, as the loop may refer to it."""
    if isinstance(present, nn.Module):
        present.load_state_dict(with_keys_of(present, saved))
    elif _is_stateful(present):
        present.load_state_dict(copy.deepcopy(saved))
    elif isinstance(present, Tensor) and isinstance(saved, Tensor) and present.shape == saved.shape:
        present.data.copy_(saved)
    elif isinstance(present, list) and isinstance(saved, list):
        present[:] = map(_filled, itertools.chain(list(present), itertools.repeat(None)), saved)
    elif isinstance(present, dict) and isinstance(saved, dict):
        filled = {key: _filled(present.get(key), value) for key, value in saved.items()}
        present.clear()
        present.update(filled)
    else:
        return copy.deepcopy(saved)
    return present


def _is_history(value: object) -> bool:
    """Return whether ``value`` is a list of scalars or the like, taken to only grow, so truncating restores it."""
    return isinstance(value, list) and not (value and isinstance(value[0], Tensor) and value[0].dim())


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
