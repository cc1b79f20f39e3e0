"""The named parts of a replica's training state, from which checkpoints and the state for joiners are made."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from lightning_distrain.checkpoint import schema
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import WorkerRandom


class Scope(Enum):
    """What the state is taken for."""

    CHECKPOINT = auto()
    """All workers contribute, and only worker 0's result is whole."""
    ALONE = auto()
    """A checkpoint in which this worker's state stands for all. It needs no other worker."""
    JOINER = auto()
    """The same for a worker that joins this one just before the next batch."""


Capture = Callable[[Scope], Any]


class StateRegistry:
    def __init__(self, comm: Communicator, random: WorkerRandom) -> None:
        self.front_end: Capture | None = None
        """Returns the model, the optimizers and the user's own state, if the front end knows all of them."""
        self.random_to_save: dict[str, Any] | None = None
        """The generators' state that training will go on from, while that is not their present one."""
        self._comm, self._random = comm, random
        self._parts: dict[str, Capture] = {}
        self._workers_parts: dict[str, Capture] = {}
        self.register("independent_random", lambda _: random.is_independent)
        self.register("random", lambda _: self.random_to_save or random_state.capture(comm.device), per_worker=True)

    def register(self, name: str, capture: Capture, per_worker: bool = False) -> None:
        (self._workers_parts if per_worker else self._parts)[name] = capture

    def own_entry(self, scope: Scope = Scope.CHECKPOINT) -> dict[str, Any]:
        """Return the registered parts, which a checkpoint has under ``schema.KEY``."""
        workers = [{name: capture(scope) for name, capture in self._workers_parts.items()}]
        if scope is Scope.CHECKPOINT:
            workers = (
                self._comm.gather_object("the collection of the workers' state for a checkpoint", workers[0]) or []
            )
        parts = {name: capture(scope) for name, capture in self._parts.items()}
        return {"format_version": schema.FORMAT_VERSION, "workers": workers} | parts

    def state_dict(self, scope: Scope) -> dict[str, Any]:
        """Return the front end's state together with ``own_entry``."""
        assert self.front_end is not None
        return dict(self.front_end(scope)) | {schema.KEY: self.own_entry(scope)}

    def restore_random(self, saved: dict[str, Any]) -> None:
        """A worker that the checkpoint does not have takes worker 0's generators."""
        schema.check_format(saved)
        # Format 1 has no such key. Its runs go on as they began, with the same numbers on all workers.
        self._random.is_independent = saved.get("independent_random", False)
        workers, comm = saved["workers"], self._comm
        if comm.rank < len(workers):
            random_state.restore(workers[comm.rank]["random"], comm.device)
        elif workers and self._random.is_independent:
            random_state.restore(workers[0]["random"], comm.device)
