"""The communicator of a job that continues when workers are lost."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import Mesh
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.job import Job, Result
from lightning_distrain.parsing import parse_count


class _NotRecorded(Exception):
    """Raised when a detached worker finds no recorded answer for a collective."""


def communicator_for(job: Job, backend: str, device: torch.device, config: DistributedConfig) -> Communicator:
    comm = (FaultTolerantCommunicator if isinstance(job, ElasticJob) else Communicator)(job, backend, device, config)
    if config.parallelism != "data":
        comm.mesh = Mesh(comm, is_hybrid=config.parallelism == "hybrid")
    return comm


def evict(comm: Communicator, rank: object) -> None:
    if not isinstance(comm.job, ElasticJob):
        raise ConfigurationError("handle_failure needs min_workers: without it, the loss of a worker ends the job.")
    comm.job.evict([parse_count("rank", rank, minimum=0, maximum=comm.world_size - 1)])


class FaultTolerantCommunicator(Communicator):
    """A communicator that retries each collective among the surviving workers until it succeeds.

    A detached worker gets the answers recorded during the job's set-up, or else acts as if all had sent its own value.
    """

    job: ElasticJob
    _depth = 0
    _alarm: object = None
    """The job's alarm when this communicator last connected. A new alarm means that it must connect again."""

    def commit(self, run: Callable[[], Result], is_step: bool = False) -> Result:
        job = self.job

        def run_connected() -> Result:
            if self._alarm is not job.alarm and not job.is_detached:
                self._alarm = job.alarm
                Communicator._connect(self)
            awaited = self.instruments.watchdog.awaited
            result = run()
            if self.instruments.watchdog.awaited != awaited:
                self._control.wait_for_device("a collective on the GPU")
            return result

        if job.is_detached and self._depth:
            raise _NotRecorded
        self.queue.drain()
        if is_step and self.world_size == 2 and self.is_whole_job and job.is_settled:
            return job.commit(self.ranks, run_connected, None)
        return job.commit(self.ranks, run_connected, lambda: self._control.gather_bytes(b"!", "the commit")())

    def post(self, label: str, body: bytes, idle_allowed: bool = False) -> list[bytes | None]:
        return self._call(partial(self._post, label, body, idle_allowed), lambda: [body] * self.world_size)

    def gather_object(self, label: str, value: object) -> list[Any] | None:
        return self._call(partial(super().gather_object, label, value), lambda: None)

    def all_reduce(self, label: str, tensor: Tensor, op: str, abstain: bool = False) -> Tensor:
        return self._call(partial(super().all_reduce, label, tensor, op, abstain), lambda: tensor)

    def all_gather(self, label: str, tensor: Tensor, abstain: bool = False) -> list[Tensor]:
        return self._call(
            partial(super().all_gather, label, tensor, abstain), lambda: [tensor.clone()] * self.world_size
        )

    def broadcast(self, label: str, tensor: Tensor, source: int, through_host: bool = True) -> Tensor:
        find = self.follow(source)
        return self._call(lambda: Communicator.broadcast(self, label, tensor, find(), through_host), lambda: tensor)

    def broadcast_bytes(self, label: str, data: bytes, source: int) -> bytes:
        return self._call(partial(super().broadcast_bytes, label, data, source), lambda: data)

    def follow(self, rank: int) -> Callable[[], int]:
        if self.job.generation is None or not rank or not self.is_whole_job:
            return lambda: rank
        member = self.job.view.ids[rank]
        return lambda: self.job.view.ids.index(member) if member in self.job.view.ids else 0

    def _post(self, label: str, body: bytes, idle_allowed: bool) -> list[bytes | None]:
        job = self.job
        if job.is_detached:
            if not self.is_recorded or (recalled := job.setup_answers.recall(label)) is None:
                raise _NotRecorded
            return recalled
        is_own_transaction = self.is_recorded and not job.is_committing
        bodies = super().post(label, body, idle_allowed)
        if is_own_transaction and any(bodies):
            job.setup_answers.record(label, bodies)
        return bodies

    def _call(self, call: Callable[[], Result], echo: Callable[[], Result]) -> Result:
        if not self.job.is_detached:
            return self.job.retry_on_reconfigure(call)
        self._depth += 1
        try:
            return call()
        except _NotRecorded:
            if self._depth > 1:
                raise
            return echo()
        finally:
            self._depth -= 1

    def _connect(self) -> None:
        if self._subgroup_of is None or callable(self._subgroup_of.subgroups):
            self.job.placement_listeners.append(weakref.WeakMethod(self._take_place))
        self.run_atomic(lambda: None)

    def _staged(self, tensor: Tensor) -> Tensor:
        """Return a copy for the backend, because a collective that fails leaves its buffer partly overwritten."""
        staged = super()._staged(tensor)
        return staged.clone() if staged.data_ptr() == tensor.data_ptr() else staged
