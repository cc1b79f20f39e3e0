"""Ends local steps in mid-run, so that another period, or none, can follow."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_distrain.comm import wire
from lightning_distrain.comm.courier import Courier
from lightning_distrain.training.consistency import average_differing
from lightning_distrain.training.local.periods import Periods

_LABEL = "the change of the local steps' period"


@torch.no_grad()
def make_weights_equal(courier: Courier, routes: Iterable[Periods], tensors: dict[str, Tensor]) -> None:
    """They become the workers' exact mean, with all that compression has held back. Every worker must call it."""
    for route in routes:
        route.hand_back()
    courier.job.persist(lambda: average_differing(courier, _LABEL, tensors))


def make_states_equal(courier: Courier, optimizer: Optimizer) -> None:
    """Every worker gets worker 0's, as when a checkpoint of local steps is resumed without them."""
    own = type(optimizer).state_dict(optimizer)

    def first() -> bytes:
        return courier.broadcast_bytes(_LABEL, b"" if courier.rank else wire.dumps(own["state"]), source=0)

    data = courier.job.persist(first)
    if courier.rank:
        groups = optimizer.param_groups  # Loading would replace them, and the loop may hold on to one.
        type(optimizer).load_state_dict(optimizer, own | {"state": wire.loads(data)})
        optimizer.param_groups = groups


def has_plain_state(optimizer: Optimizer) -> bool:
    """Only such a state can be sent, for a checkpoint of local steps or at their end."""
    skeleton: Any = tree_map_only(Tensor, lambda _: None, [dict(each) for each in optimizer.state.values()])
    try:
        wire.dumps(skeleton)
    except TypeError:
        return False
    return True
