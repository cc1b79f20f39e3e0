"""The transports that carry one replica's buckets, and the order of the second rounds of two-round transfers."""

import weakref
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
    """A transfer in two rounds, of which the link starts the second once the first has ended."""

    def __init__(self, link: "Link", first: Transfer, proceed: Callable[[], Transfer]) -> None:
        self.first, self.proceed = first, proceed
        self.second: Transfer | None = None
        self._link = link

    def wait(self) -> None:
        while self.second is None:
            self._link.advance()
        self.second.wait()


class StreamRelay:
    """A transfer in two rounds on a GPU. Both are queued at once on a side stream, so computation waits for neither."""

    def __init__(self, side: torch.cuda.Stream, first: Transfer, proceed: Callable[[], Transfer]) -> None:
        own = torch.cuda.current_stream(side.device)
        side.wait_stream(own)
        # The side stream uses the tensors that `proceed` holds. If they are given up, their next user must wait.
        self._kept_alive, self._on_drop = proceed, weakref.finalize(self, own.wait_stream, side)
        self._on_drop.atexit = False
        with torch.cuda.stream(side), torch.no_grad():
            first.wait()
            self._second = proceed()

    def wait(self) -> None:
        self._second.wait()
        self._on_drop.detach()


class Link:
    """The transports for buckets. A first round ends at a different time on each worker, and backward must not wait
    for it. So on gloo, second rounds have their own transport, where they start in the order of the first rounds."""

    def __init__(self, comm: Communicator, two_rounds: bool, through_owners: bool = False) -> None:
        self.comm, self.stopwatch = comm, comm.instruments.stopwatch
        self.through_owners = through_owners and comm.world_size > 1
        """Whether each worker is the server of a shard, for any compressor or none."""
        self.residual_shares = [1] * comm.place.replicas
        """For each replica, the number of replicas that its residuals stand for."""
        self._lender = comm
        self.first = comm.open_transport()
        # Collectives on two process groups can deadlock a GPU, so there both rounds share one transport.
        self._in_lockstep = comm.backend != "gloo"
        self.second = comm.open_transport() if two_rounds and not self._in_lockstep else self.first
        self.abandoned: list[InFlight] = []
        """Transfers of backward passes that raised. The transports stay in step only if all workers have as many."""
        self._waiting: deque[Relay] = deque()
        self._side_stream = torch.cuda.Stream(comm.device) if "nccl" in comm.backend else None

    @property
    def residual_share(self) -> int:
        return self.residual_shares[self.comm.place.replica]

    @property
    def bytes_sent(self) -> int:
        return sum(transport.bytes_sent for transport in {self.first, self.second})

    @property
    def needs_polling(self) -> bool:
        """Whether to call ``poll`` often, to start second rounds early or to profile when each transfer ends."""
        return self.stopwatch.keeps_spans or (bool(self._waiting) and not self._in_lockstep)

    def relay(self, first: Transfer, proceed: Callable[[], Transfer]) -> InFlight:
        """Have ``proceed`` process the result of the ``first`` round, and start the second."""
        if self._side_stream is not None and first.is_on_stream:
            return StreamRelay(self._side_stream, first, proceed)
        self._waiting.append(Relay(self, first, proceed))
        return self._waiting[-1]

    def poll(self) -> None:
        """Start the second rounds whose first rounds have finished."""
        while not self._in_lockstep and self._waiting and self._waiting[0].first.is_done():
            self.advance()

    def before_start(self) -> None:
        """Start the pending second rounds before the next bucket, except on gloo."""
        if self._in_lockstep:
            self.comm.queue.drain()  # The executor's background calls must come first on every worker.
            self.flush()

    def start_queued(self) -> None:
        """Start the transfers that would otherwise be put off until they are waited for."""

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
