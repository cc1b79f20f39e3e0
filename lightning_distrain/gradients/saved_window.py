"""Saves and loads the gradients that a loop which counts its own micro-batches has left in ``.grad``.

Those of passes under ``no_sync`` are *pending*. Those that were averaged, but not yet applied, are *settled*.
"""

from typing import Any

from torch import Tensor

from lightning_distrain.gradients.accumulation import Unapplied, add
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.residuals import on_cpu


def own_part(group: GradientGroup, with_settled: bool, is_in_pass: bool) -> dict[str, Any]:
    """Return the entries for this worker's part of a checkpoint. There are none between two steps."""
    group.note_user_edits()
    own = group.local.unapplied()
    if not own.pending and not (own.settled and with_settled):
        return {}
    passes = {"weights": own.weights, "factor": own.factor_per_weight, "is_in_pass": is_in_pass}
    return {"pending": on_cpu(own.pending), "settled": on_cpu(own.settled) if with_settled else {}, "passes": passes}


def names_in(state: dict[str, Any]) -> set[str]:
    """Return the names of the parameters for which our part of an optimizer's saved state has such gradients."""
    parts = state["parts"].values() if "parts" in state else [state]
    holders = (worker for part in parts for worker in part.get("workers", ()) if "passes" in worker)
    return {name for worker in holders for name in (*worker["pending"], *worker["settled"])}


def restore(group: GradientGroup, workers: list[dict[str, Any]], rank: int, world_size: int) -> None:
    """Load this worker's gradients. If the number of workers differs, each gets an equal part of their sum."""
    if not (holders := [each for each in workers if "passes" in each]):
        return
    is_same = len(workers) == world_size
    own = [each for each in [workers[rank]] if "passes" in each] if is_same else holders
    pending: dict[str, Tensor] = {}
    weights = [0.0] * max((len(each["passes"]["weights"]) for each in own), default=0)
    for worker in own:
        for name, tensor in group.placed(worker["pending"]).items():
            pending[name] = add(pending.get(name), tensor if is_same else tensor / world_size)
        for index, weight in enumerate(worker["passes"]["weights"]):
            weights[index] += weight if is_same else weight / world_size
    first = (own or holders)[0]
    settled = group.placed(first["settled"] or holders[0]["settled"])
    group.local.loaded = Unapplied(pending, settled, weights, first["passes"]["factor"])
    group.local.show_loaded(group.parameters)
    # A script that resumes inside an epoch runs that epoch's first lines again, which may clear the gradients.
    if not first["passes"]["is_in_pass"]:
        group.local.loaded = None
