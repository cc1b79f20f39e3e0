"""What a checkpoint stores for each worker, apart from any optimizer."""

from typing import TYPE_CHECKING, Any

from lightning_distrain.comm.courier import Courier
from lightning_distrain.training import random_state, state

if TYPE_CHECKING:
    from lightning_distrain.training.replica import Replica


def save(replica: "Replica", **own: Any) -> dict[str, Any]:
    """The random generators, and whatever else is in ``own``. Every worker must call it; only worker 0's is whole."""
    courier = replica.courier
    own["random"] = replica.random_to_save or random_state.capture(courier.device)
    workers = courier.collect("the collection of the workers' state for a checkpoint", own)
    return {"format_version": state.FORMAT_VERSION, "workers": workers or []}


def restore_random(saved: dict[str, Any], courier: Courier) -> None:
    """A worker that the checkpoint does not have keeps its own generators."""
    state.check_format(saved)
    if courier.rank < len(saved["workers"]):
        random_state.restore(saved["workers"][courier.rank]["random"], courier.device)
