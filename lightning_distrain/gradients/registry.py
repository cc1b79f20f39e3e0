"""Gives each parameter a persistent name and a gradient group."""

import re
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.hooks import BackwardHooks


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that this one holds as attributes, as SAM and Lookahead do."""
    return [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each is not optimizer]


class ParameterRegistry:
    """Tracks the parameters of the modules and of the optimizers.

    A tied parameter has its first name. One that several optimizers share belongs to the last that was set up.
    """

    def __init__(self, spare_group: GradientGroup, hooks: BackwardHooks) -> None:
        self.groups = [spare_group]
        """The optimizers' groups in the order of their set-up, then the group for parameters of no optimizer."""
        self.on_replaced: Callable[[set[str]], bool] = lambda _: True
        """Drops whatever else is kept under these names, and returns whether they may be used again."""
        self._hooks = hooks
        self._prefixes: dict[nn.Module, str] = {}
        self._modules_seen = 0
        self._names: dict[Tensor, str] = {}
        self._taken: set[str] = set()
        self._group_of: dict[Tensor, GradientGroup] = {}
        self._places: dict[int, tuple[GradientGroup, str]] = {}
        """Each parameter's group and name. Its id is the key, as hashing a tensor is slow."""
        self._groups_of_module: dict[nn.Module, set[GradientGroup]] = {}
        self._identities: list[list[int]] | None = None

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._prefixes)

    def add_module(self, module: nn.Module) -> None:
        self._prefixes.setdefault(module, f"module{self._modules_seen}:" if self._modules_seen else "")
        self._modules_seen += 1
        self._name_module_parameters()
        self._identities = None

    def remove_module(self, module: nn.Module) -> list[Optimizer]:
        """Remove the module, and return the optimizers that had its parameters and have no other module's."""
        del self._prefixes[module]
        kept = {parameter for other in self._prefixes for parameter in self._parameters_in(other).values()}
        gone = set(self._parameters_in(module).values()) - kept
        for parameter in gone & self._names.keys():
            del self._names[parameter]
            self._places.pop(id(parameter), None)
            self._hooks.forget_parameter(parameter)
        self._identities = None
        optimizers = [group.optimizer for group in self.groups if group.optimizer is not None]
        return [each for each in optimizers if kept.isdisjoint(parameters_of(each)) and gone & set(parameters_of(each))]

    def holds(self, module: nn.Module, parameter: Tensor) -> bool:
        return any(each is parameter for each in self._parameters_in(module).values())

    def has_modules_of(self, names: Iterable[str]) -> bool:
        """Return whether there is a first module, and each later one that these parameter names refer to."""
        prefixes = {found[0] for name in names if (found := re.match(r"module\d+:", name))}
        return bool(self._prefixes) and prefixes.issubset(self._prefixes.values())

    def add_group(self, group: GradientGroup) -> None:
        self.groups = [*self.groups[:-1], group, self.groups[-1]]
        self._identities = None

    def remove_group(self, group: GradientGroup) -> None:
        self.groups = [each for each in self.groups if each is not group]
        self._identities = None

    def place_of(self, parameter: Tensor) -> tuple[GradientGroup, str] | None:
        return self._places.get(id(parameter))

    def groups_of(self, modules: Iterable[nn.Module]) -> set[GradientGroup]:
        return {group for module in modules for group in self._groups_of_module.get(module, ())}

    def embeddings(self) -> set[str]:
        """Return the names of the lookup tables, including those that are tied to an output layer."""
        parts = (part for module in self._prefixes for part in module.modules())
        tables = (part._parameters.get("weight") for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        return {self._names[table] for table in tables if table in self._names}

    def refresh(self) -> list[Tensor]:
        """Assign the parameters to groups again if a module or optimizer has changed, and return the new ones."""
        owned = [(group, group.optimizer) for group in self.groups if group.optimizer is not None]
        # No id can be reused, because `_names` keeps these parameters alive.
        identities = [list(map(id, parameters_of(optimizer))) for _, optimizer in owned]
        if identities == self._identities:
            return []
        self._drop_replaced([optimizer for _, optimizer in owned])
        known = len(self._names)
        self._name_module_parameters()
        owners: dict[Tensor, GradientGroup] = {}
        for number, (group, optimizer) in enumerate(owned):
            for index, parameter in enumerate(parameters_of(optimizer)):
                self._name(parameter, f"optimizer{number}:{index}")
                owners[parameter] = group
        self._group_of = {parameter: owners.get(parameter, self.groups[-1]) for parameter in self._names}
        self._places = {id(entry): (self._group_of[entry], name) for entry, name in self._names.items()}
        for group in self.groups:
            group.parameters = {
                name: self._exchanged_for(entry)
                for entry, name in self._names.items()
                if self._group_of[entry] is group
            }
        for group, optimizer in owned:
            group.borrowed = [self._names[entry] for entry in parameters_of(optimizer) if owners[entry] is not group]
        self._groups_of_module = {
            module: {self._group_of[each] for each in self._parameters_in(module).values()} for module in self._prefixes
        }
        self._identities = identities
        return list(map(self._exchanged_for, list(self._names)[known:]))

    def _drop_replaced(self, optimizers: list[Optimizer]) -> None:
        """Forget the parameters that no module and no optimizer has any longer, so that others can take their names."""
        present = {each for module in self._prefixes for each in self._parameters_in(module).values()}
        present.update(*map(parameters_of, optimizers))
        replaced = [each for each in self._names if each not in present]
        names = {self._names.pop(each) for each in replaced}
        for parameter in replaced:
            self._hooks.forget_parameter(parameter)
        for group in self.groups if names else ():
            group.forget(names)
        if names and self.on_replaced(names):
            self._taken -= names

    def _parameters_in(self, module: nn.Module) -> Mapping[str, Tensor]:
        return dict(module.named_parameters())

    def _exchanged_for(self, parameter: Tensor) -> Tensor:
        return parameter

    def _name_module_parameters(self) -> None:
        for module, prefix in self._prefixes.items():
            for name, parameter in self._parameters_in(module).items():
                self._name(parameter, prefix + name.replace("_orig_mod.", ""))

    def _name(self, parameter: Tensor, name: str) -> None:
        if parameter in self._names:
            return
        # A layer that replaces another comes with the same name, while an optimizer may still hold the old one.
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        self._names[parameter] = name
        self._hooks.watch_parameter(parameter)
