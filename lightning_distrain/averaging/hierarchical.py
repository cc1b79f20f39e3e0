"""Sum within each host, average among the hosts' first workers, and broadcast the result within each host."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, Bucket, DenseBucket, Inputs, Offer
from lightning_distrain.averaging.link import InFlight, Link
from lightning_distrain.averaging.recipe import Recipe
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.handle import CallQueue
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.compression import ErrorFeedback


class TieredLink(Link):
    """A link whose own transport connects a host's workers, while ``between`` connects the hosts' first workers.

    The transfer between hosts needs the host's sum, and backward must not wait for that. So on CPUs a thread does the
    waiting. Elsewhere all transfers are put off until backward is over, as a second thread could deadlock a GPU.
    """

    def __init__(self, job: Communicator, host: Communicator, two_rounds: bool) -> None:
        super().__init__(host, two_rounds=False)
        self.comm, self.hosts = job, host.subgroups
        self.leads = host.rank == 0
        sizes = {ranks[0]: len(ranks) for ranks in self.hosts}
        self.residual_shares = [sizes.get(rank, 0) for rank in job.ranks]
        self.between = Link(
            job.split((tuple(sizes), *((rank,) for ranks in self.hosts for rank in ranks[1:]))), two_rounds
        )
        self._thread = CallQueue() if (job.device.type, job.backend) == ("cpu", "gloo") else None
        job.job.generation_cleanups.append(self._end_thread)
        self._running: deque[Future[None]] = deque()
        self._put_off: deque[Callable[[], None]] = deque()

    @property
    def bytes_sent(self) -> int:
        """The bytes sent to other hosts."""
        return self.between.bytes_sent

    def later(self, call: Callable[[], None]) -> InFlight:
        """Queue ``call`` for the thread, or else for ``wait``. Nothing else may use the transports until ``wait``."""
        if self._thread is None:
            self._put_off.append(torch.no_grad()(call))
        else:
            self._running.append(self._thread.submit(torch.no_grad()(call)))
        return self

    def wait(self) -> None:
        while self._running:
            with self.stopwatch.timing(Phase.BLOCKED):
                self._running.popleft().result()
        self.start_queued()

    def start_queued(self) -> None:
        while self._put_off:
            self._put_off.popleft()()

    @property
    def needs_polling(self) -> bool:
        return True

    def poll(self) -> None:
        if not self._put_off and (not self._running or self._running[-1].done()):
            self.between.poll()

    def before_start(self) -> None:
        """Do nothing, as starting a bucket on this link only queues it."""

    def abort_if_stranded(self) -> None:
        super().abort_if_stranded()
        self.between.abort_if_stranded()

    def flush(self) -> None:
        self.wait()
        self.between.flush()

    def finish_abandoned(self) -> None:
        if self.abandoned:
            super().finish_abandoned()
            self.between.finish_abandoned()

    def close(self) -> None:
        if self._end_thread in (cleanups := self.comm.job.generation_cleanups):
            cleanups.remove(self._end_thread)
        if self._thread is not None:
            self._thread.close()
        self.between.close()
        super().close()

    def _end_thread(self) -> None:
        if self._thread is not None:
            self._thread.drain()
            self._thread.close()


class TieredBucket(DenseBucket):
    """Sums within the host, then averages through ``inner``, where a host is one worker with its mean and weight."""

    def __init__(self, templates: Mapping[str, Tensor], link: TieredLink, inner: Bucket) -> None:
        super().__init__(templates, link, ErrorFeedback())
        self._tiers, self._inner = link, inner

    def wait(self) -> None:
        super().wait()
        if self._tiers.leads:
            self._inner.wait()

    def spread(self, weights: list[float]) -> None:
        if self._tiers.leads:
            slots = self._slots
            totals = self._inner.read(list(slots), slots.__getitem__, self._by_host(weights), sum(weights) / self._unit)
            if elsewhere := [name for name, total in totals.items() if total is not slots[name]]:
                torch._foreach_copy_([slots[name] for name in elsewhere], [totals[name] for name in elsewhere])
            self.residuals = self._inner.residuals
        assert self._buffer is not None
        self._transport.broadcast(self._buffer, 0, LABEL).wait()

    def recipe(self, name: str, weights: list[float], multiplier: float) -> Recipe | None:
        if not self._tiers.leads:
            return None
        if recipe := self._inner.recipe(name, self._by_host(weights), sum(weights) / self._unit):
            recipe.scale = multiplier * self._unit / sum(weights)
        return recipe

    def abandon(self) -> None:
        if self._transfer is not None:
            self._link.abandoned.append(self._tiers.later(self._inner.abandon))

    def release_residuals(self) -> None:
        self._inner.release_residuals()

    def _by_host(self, weights: list[float]) -> list[float]:
        return [sum(weights[rank] for rank in ranks) for ranks in self._tiers.hosts]

    def _sum(self, buffer: Tensor, inputs: Inputs) -> InFlight:
        return self._tiers.later(partial(self._pass_on, buffer, self._slots, inputs))

    def _pass_on(self, buffer: Tensor, slots: dict[str, Tensor], inputs: Inputs) -> None:
        own_weight = buffer.new_full((1,), inputs.weight, dtype=torch.float64)
        for transfer in [self._transport.all_reduce(part, LABEL) for part in (own_weight, buffer)]:
            transfer.wait()
        if self._tiers.leads:
            weight = float(own_weight)
            offers = {name: Offer(slot, inputs.unit / weight) for name, slot in slots.items()} if weight else {}
            self._tiers.between.poll()
            self._tiers.between.before_start()
            self._inner.start(Inputs(weight, inputs.unit, inputs.update, offers))
