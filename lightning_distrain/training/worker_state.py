"""What a checkpoint stores for each worker, apart from any optimizer."""

from typing import TYPE_CHECKING, Any

from lightning_distrain.training import random_state, state

if TYPE_CHECKING:
    from lightning_distrain.training.replica import Replica


def save(replica: "Replica", **own: Any) -> dict[str, Any]:
    """The random generators, and whatever else is in ``own``. Every worker must call it; only worker 0's is whole."""
    saved = save_alone(replica, **own)
    workers = replica.courier.collect("the collection of the workers' state for a checkpoint", saved["workers"][0])
    return saved | {"workers": workers or []}


def save_alone(replica: "Replica", **own: Any) -> dict[str, Any]:
    """Like ``save``, with this worker's state standing for all."""
    own["random"] = replica.random_to_save or random_state.capture(replica.courier.device)
    return {
        "format_version": state.FORMAT_VERSION,
        "workers": [own],
        "independent_random": replica.random.is_independent,
        "plan": None if replica.keeper is None else replica.keeper.plan.state(),
    }


def restore_random(saved: dict[str, Any], replica: "Replica") -> None:
    """A worker that the checkpoint does not have takes worker 0's generators."""
    state.check_format(saved)
    # Format 1 has no such key. Its runs go on as they began, with the same numbers on all workers.
    replica.random.is_independent = saved.get("independent_random", False)
    workers, courier = saved["workers"], replica.courier
    if courier.rank < len(workers):
        random_state.restore(workers[courier.rank]["random"], courier.device)
    elif workers and replica.random.is_independent:
        random_state.restore(workers[0]["random"], courier.device)
