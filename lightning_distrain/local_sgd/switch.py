"""Ends local steps in mid-run, so that another period, or none, can follow."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_distrain.averaging.consistency import average_differing
from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.local_sgd.policy import SyncPolicy

_LABEL = "the change of the local steps' period"


@torch.no_grad()
def make_weights_equal(comm: Communicator, policies: Iterable[SyncPolicy], tensors: dict[str, Tensor]) -> None:
    """Set the weights to the workers' exact mean, compression residuals included. Every worker must call it."""
    for policy in policies:
        policy.hand_back()
    comm.job.retry_on_reconfigure(lambda: average_differing(comm, _LABEL, tensors))


def make_states_equal(comm: Communicator, optimizer: Optimizer) -> None:
    """Give every worker worker 0's optimizer state, as when a checkpoint of local steps is resumed without them."""
    own = type(optimizer).state_dict(optimizer)

    def first() -> bytes:
        data = b"" if comm.rank else wire.dumps((own["state"], list(map(_statistics, optimizer.param_groups))))
        return comm.broadcast_bytes(_LABEL, data, source=0)

    data = comm.job.retry_on_reconfigure(first)
    if comm.rank:
        states, statistics = wire.loads(data)
        groups = optimizer.param_groups  # Loading would replace them, and the loop may hold on to one.
        type(optimizer).load_state_dict(optimizer, own | {"state": states})
        optimizer.param_groups = groups
        for group, numbered, entries in zip(groups, own["param_groups"], statistics, strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                _undo_casts(optimizer.state.get(parameter, {}), states.get(number, {}))
            group.update(tree_map_only(Tensor, partial(Tensor.to, device=comm.device), entries))


def has_plain_state(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's state can be sent, as a checkpoint or the end of local steps requires."""
    return _is_plain([dict(each) for each in optimizer.state.values()])


def _statistics(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's plain entries, where Prodigy keeps statistics, without the rates, which are equal already."""
    return {
        key: value for key, value in group.items() if key not in ("params", "lr", "initial_lr") and _is_plain(value)
    }


def _undo_casts(loaded: dict[str, Any], sent: dict[str, Any]) -> None:
    """Restore the dtypes of worker 0's tensors, which loading has cast to their parameter's dtype."""
    for key, tensor in sent.items():
        if isinstance(tensor, Tensor) and isinstance(cast := loaded.get(key), Tensor) and cast.dtype != tensor.dtype:
            loaded[key] = tensor.to(cast.device)


def _is_plain(value: Any) -> bool:
    try:
        wire.dumps(tree_map_only(Tensor, lambda _: None, value))
    except TypeError:
        return False
    return True
