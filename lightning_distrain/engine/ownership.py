"""Sees to it that one front end at a time exchanges a parameter's gradient.

The one that was set up last takes the module over, and the earlier one raises if it is used to train again. It cannot
depend on which has been dropped: during ``model = DistributedDataParallel(net)``, the old ``model`` still lives.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.hooks import BackwardHooks
from lightning_distrain.gradients.registry import inner_optimizers
from lightning_distrain.replica.replica import Replica

_ADVICE = (
    "Two of them would exchange each gradient twice. Keep one DistributedDataParallel, DistributedTrainer, Fabric or "
    "Trainer for a module, and put networks that share parameters into the same one."
)
_refusals: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()


class Ownership:
    def __init__(self, replica: Replica, hooks: BackwardHooks, remove_optimizer: Callable[[Optimizer], None]) -> None:
        self.may_give_up = True
        """False while a loop that the user does not control is under way."""
        self._replica, self._hooks, self._remove_optimizer = replica, hooks, remove_optimizer
        self._given_up: WeakSet[nn.Module] = WeakSet()
        self._has_given_up_all = False
        hooks.give_up = self._give_up

    def has_given_up(self, module: nn.Module) -> bool:
        return module in self._given_up and module not in self._replica.modules

    def check_has_modules(self) -> None:
        if self._has_given_up_all and not self._replica.modules:
            raise taken_over()

    def settle(self) -> None:
        """Before a backward pass, find an owner for each shared parameter that has been unfrozen. Raise if we lose."""
        if not self._hooks.settle_shared():
            raise taken_over()
        self.check_has_modules()

    def _give_up(self, parameter: Tensor) -> None:
        replica = self._replica
        modules = [module for module in replica.modules if replica.registry.holds(module, parameter)]
        if not self.may_give_up or not modules:
            raise ConfigurationError(
                f"lightning_distrain is training this parameter already, by another wrapper or strategy. {_ADVICE}",
                on_all_workers=True,
            )
        for module in modules:
            replica.remove_module(module, self._retire)
            self._given_up.add(module)
        if not replica.modules:
            self._has_given_up_all = True
            for optimizer in list(replica.optimizer_steps):
                self._retire(optimizer)
            self._hooks.remove()

    def _retire(self, optimizer: Optimizer) -> None:
        """Refuse the optimizer's steps, as no exchange might precede them, until a front end sets it up again."""
        self._remove_optimizer(optimizer)
        allow_steps(optimizer)
        for each in (optimizer, *inner_optimizers(optimizer)):
            if hasattr(each, "_optimizer_step_pre_hooks"):  # A wrapper such as Lookahead may skip Optimizer.__init__.
                _refusals[each] = each.register_step_pre_hook(_refuse_step)


def allow_steps(optimizer: Optimizer) -> None:
    for each in (optimizer, *inner_optimizers(optimizer)):
        if (refusal := _refusals.pop(each, None)) is not None:
            refusal.remove()


def _refuse_step(*_: object) -> None:
    raise taken_over("To go on with this optimizer, set it up there too.")


def taken_over(advice: str = _ADVICE) -> ConfigurationError:
    return ConfigurationError(
        f"Parameters of this module have been set up again since, by another wrapper or strategy. {advice}",
        on_all_workers=True,
    )
