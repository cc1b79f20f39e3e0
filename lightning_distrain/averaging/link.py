"""The channels on which one replica's buckets travel, and the order of second rounds."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.comm.transport import Transfer


class InFlight(Protocol):
    def wait(self) -> None: ...


class Relay:
    """A transfer of two rounds. ``proceed`` works on the first one's result, and starts the second."""

    def __init__(self, link: "Link", first: Transfer, proceed: Callable[[], Transfer]) -> None:
        self.first, self.proceed = first, proceed
        self.second: Transfer | None = None
        self._link = link

    def wait(self) -> None:
        while self.second is None:
            self._link.advance()
        self.second.wait()


class Link:
    """A first round ends at a different moment on each worker, and backward must not wait for it. So second rounds
    have a channel of their own, where they keep the order of the first rounds, whenever they start."""

    def __init__(self, comm: Communicator, two_rounds: bool, through_owners: bool = False) -> None:
        self.comm, self.stopwatch = comm, comm.instruments.stopwatch
        self.through_owners = through_owners and comm.world_size > 1
        """Whether each worker is the server of a shard, for any compressor or none."""
        self.residual_shares = [1] * comm.place.replicas
        """For each replica, for how many replicas its residuals stand."""
        self._lender = comm
        self.first = comm.open_transport()
        # Collectives of two communicators can deadlock a GPU, so there the one order is kept on one channel.
        self._in_lockstep = comm.backend != "gloo"
        self.second = comm.open_transport() if two_rounds and not self._in_lockstep else self.first
        self.abandoned: list[InFlight] = []
        """From backward passes that raised. The channels are still in step only if every worker has as many."""
        self._waiting: deque[Relay] = deque()

    @property
    def residual_share(self) -> int:
        return self.residual_shares[self.comm.place.replica]

    @property
    def bytes_sent(self) -> int:
        return sum(transport.bytes_sent for transport in {self.first, self.second})

    @property
    def needs_polling(self) -> bool:
        """Often, to start second rounds soon, or for a profile that tells when each transfer has ended."""
        return self.stopwatch.keeps_spans or (bool(self._waiting) and not self._in_lockstep)

    def relay(self, first: Transfer, proceed: Callable[[], Transfer]) -> Relay:
        self._waiting.append(Relay(self, first, proceed))
        return self._waiting[-1]

    def poll(self) -> None:
        """Starts the second rounds that need no waiting."""
        while not self._in_lockstep and self._waiting and self._waiting[0].first.is_done():
            self.advance()

    def before_start(self) -> None:
        """In lockstep, a second round starts just before the next bucket. On a GPU only the stream waits for that."""
        if self._in_lockstep:
            self.comm.queue.drain()  # The executor's calls in the background come first on every worker.
            self.flush()

    def abort_if_stranded(self) -> None:
        self.first.abort_if_stranded()

    def finish_abandoned(self) -> None:
        while self.abandoned:
            self.abandoned.pop(0).wait()

    def flush(self) -> None:
        while self._waiting:
            self.advance()

    @torch.no_grad()
    def advance(self) -> None:
        relay = self._waiting[0]
        relay.first.wait()
        with self.stopwatch.timing(Phase.ENCODING):
            relay.second = relay.proceed()
        self._waiting.popleft()

    def close(self) -> None:
        for transport in dict.fromkeys([self.second, self.first]):
            self._lender.close_transport(transport)
