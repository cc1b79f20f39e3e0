"""The named parts of a replica's training state, from which checkpoints and the state for joiners are made."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from lightning_distrain.checkpoint import schema
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.rng import random_state
from lightning_distrain.rng.worker_random import WorkerRandom


class Scope(Enum):
    """The purpose for which the state is captured."""

    CHECKPOINT = auto()
    """A checkpoint to which all workers contribute. Only worker 0's result is complete."""
    ALONE = auto()
    """A checkpoint in which this worker's state stands for all. It needs no other worker."""
    JOINER = auto()
    """Like ``ALONE``, but to heal a joiner just before the next batch."""


Capture = Callable[[Scope], Any]


class StateRegistry:
    def __init__(self, comm: Communicator, random: WorkerRandom) -> None:
        self.front_end: Capture | None = None
        """A callback that returns the model, the optimizers and the user's state, if the front end knows them all."""
        self.random_to_save: dict[str, Any] | None = None
        """The random state to save instead of the current one, if training will continue from another state."""
        self._comm, self._random = comm, random
        self._parts: dict[str, Capture] = {}
        self._workers_parts: dict[str, Capture] = {}
        self.register("independent_random", lambda _: random.is_independent)
        self.register("random", lambda _: self.random_to_save or random_state.capture(comm.device), per_worker=True)

    def register(self, name: str, capture: Capture, per_worker: bool = False) -> None:
        (self._workers_parts if per_worker else self._parts)[name] = capture

    def own_entry(self, scope: Scope = Scope.CHECKPOINT) -> dict[str, Any]:
        """Return the state of the registered parts, which a checkpoint stores under ``schema.KEY``."""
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
        """Restore this worker's random state. If none was saved and workers draw independently, use worker 0's."""
        schema.check_format(saved)
        # Format 1 has no such key. Its runs go on as they began, with the same numbers on all workers.
        self._random.is_independent = saved.get("independent_random", False)
        workers, comm = saved["workers"], self._comm
        if comm.rank < len(workers):
            random_state.restore(workers[comm.rank]["random"], comm.device)
        elif workers and self._random.is_independent:
            random_state.restore(workers[0]["random"], comm.device)
