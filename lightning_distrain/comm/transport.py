"""Collectives on one process group, each with a timeout and a count of its traffic."""

from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial, reduce

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm import eager
from lightning_distrain.comm.deadline import Deadline
from lightning_distrain.comm.handle import Result
from lightning_distrain.comm.instruments import Instruments, StatsSlots
from lightning_distrain.comm.shared_memory import SharedMemory
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.comm.waiting import wait_aside, wait_for_future, wait_in_slices, wait_on_stream
from lightning_distrain.comm.wire import byte_tensor
from lightning_distrain.errors import CommunicationError, Interrupted
from lightning_distrain.membership.job import Job
from lightning_distrain.membership.rendezvous import first_line

REDUCTIONS: dict[str, tuple[dist.ReduceOp.RedOpType, Callable[..., Tensor]]] = {
    "sum": (dist.ReduceOp.SUM, torch.add),
    "mean": (dist.ReduceOp.SUM, torch.add),
    "min": (dist.ReduceOp.MIN, torch.minimum),
    "max": (dist.ReduceOp.MAX, torch.maximum),
    "product": (dist.ReduceOp.PRODUCT, torch.mul),
}
_SHORT_BYTES = 1 << 16
_GATHER_INTO = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER_SUMS = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class Transfer:
    """A collective that has been started and can be waited for."""

    is_on_stream = False
    """Whether ``wait`` makes a GPU's stream wait, and not the host."""

    def __init__(self, finish: Callable[[], None] | None = None, has_arrived: Callable[[], bool] = bool) -> None:
        self._finish, self._has_arrived = finish, has_arrived

    def is_done(self) -> bool:
        """Return whether ``wait`` is sure to return at once."""
        return self._finish is None or self._has_arrived()

    def wait(self) -> None:
        finish, self._finish, self._has_arrived = self._finish, None, bool
        if finish is not None:
            finish()


class Transport:
    """Starts collectives without checking them: every worker must make the same calls in the same order.

    Tensors must be contiguous. After a failure it refuses all further calls, as its workers are no longer in step.
    """

    def __init__(
        self, job: Job, group: dist.ProcessGroup | None, ranks: Sequence[int], timeout: float, instruments: Instruments
    ) -> None:
        """Wrap ``group``, whose members have ``ranks`` in the job. All other ranks here count within the group."""
        self.group, self.ranks = group, ranks
        self.memory: SharedMemory | None = None
        """The shared memory, if any, that replaces the group for collectives of CPU tensors."""
        self.rank, self.size = ranks.index(job.placement.rank), len(ranks)
        self.long_wait_listeners: list[Callable[[bool], None]] = []
        self.in_flight = 0
        self.bytes_sent = 0
        self.all_stats: StatsSlots | None = None
        """The worker stats that travel with control messages. Only the whole job's control transport has them."""
        self.is_within_host = False
        self.is_eager = False
        """Whether short CPU tensors go through an ``EagerChannel``, as they should between hosts."""
        self._job, self._timeout, self._instruments = job, timeout, instruments
        self._traffic, self._stopwatch = instruments.traffic, instruments.stopwatch
        self._watchdog = instruments.watchdog
        self._is_gloo = group is not None and dist.get_backend(group) == "gloo"
        self._is_nccl = group is not None and "nccl" in dist.get_backend(group)
        self._swaps: dict[Transfer, list[dist.Work | None]] = {}
        """The pending sends and receives of each swap, kept alive because gloo holds only weak references to them."""
        self._failure: str | None = None
        self.alarm = job.alarm

    @property
    def is_given_up(self) -> bool:
        return self.alarm.is_set()

    def disagree(self, ranks: Sequence[int], message: str) -> CommunicationError:
        self._job.disagree([self.ranks[rank] for rank in ranks], message)
        return self.fail(message, on_all_workers=True)

    def all_reduce(self, tensor: Tensor, label: str, op: str = "sum") -> Transfer:
        sent, (torch_op, combine) = 2 * tensor.nbytes * (self.size - 1) // self.size, REDUCTIONS[op]
        if memory := self._memory_for(tensor):
            return self._queue(label, sent, memory, partial(memory.all_reduce, tensor.view(-1), combine))
        if self._goes_eagerly(tensor, tensor.nbytes) and (self.size == 2 or tensor.nbytes <= _SHORT_BYTES):
            rows = tensor.new_empty((self.size, *tensor.shape))  # A ring would take two trips for each worker.
            rows[self.rank].copy_(tensor)
            total = lambda: tensor.copy_(reduce(combine, rows))  # noqa: E731
            return self._swap_eagerly(list(rows), [rows[self.rank]] * self.size, label, total)
        return self._start(label, tensor, sent, "all_reduce", tensor, op=torch_op)

    def all_gather(self, rows: Tensor, tensor: Tensor, label: str) -> Transfer:
        """Start to fill ``rows[rank]`` with each worker's one-dimensional ``tensor``."""
        sent = tensor.nbytes * (self.size - 1)
        if memory := self._memory_for(tensor):
            return self._queue(label, sent, memory, partial(memory.all_gather, rows, tensor))
        if self._goes_eagerly(tensor, tensor.nbytes):
            rows[self.rank].copy_(tensor)
            return self._swap_eagerly(list(rows), [tensor] * self.size, label)
        if self.size > 1 and not (tensor.is_cpu and (self._is_gloo or tensor.nbytes <= _SHORT_BYTES)):
            return self._start(label, tensor, sent, "all_gather", list(rows), tensor)
        # gloo's all-gather goes round a ring, and through a temporary. Sending to each peer directly takes one hop.
        if tensor.nbytes > _SHORT_BYTES and self._is_gloo:
            rows[self.rank].copy_(tensor)
            return self._swap(list(rows), [tensor] * self.size, label)
        if self.size <= 2:
            rows[self.rank].copy_(tensor)
            lengths = self._but_own([len(tensor)] * self.size)
            return self._start(label, tensor, sent, "all_to_all_single", rows[-1 - self.rank], tensor, lengths, lengths)
        return self._start(label, tensor, sent, "all_to_all_single", rows, tensor.repeat(self.size, 1))

    def gather_bytes(self, data: bytes, label: str) -> Callable[[], list[bytes]]:
        """Start to gather ``data``, of equal length on all workers, and return a function that waits for the result."""
        gathered: list[bytes] = []
        if self.size == 1:
            return lambda: [data]
        if self.memory is not None and len(data) <= _SHORT_BYTES:
            collective = partial(self.memory.gather_bytes, data, gathered)
            transfer, rows = self._queue(label, len(data) * (self.size - 1), self.memory, collective), None
        else:
            rows = torch.empty((self.size, len(data)), dtype=torch.uint8, device="cpu")
            transfer = self.all_gather(rows, byte_tensor(data), label)

        def wait() -> list[bytes]:
            transfer.wait()
            return gathered if rows is None else [row.tobytes() for row in rows.numpy()]

        return wait

    def gather_shards(self, whole: Tensor, shard: Tensor, label: str) -> Transfer:
        """Start to gather all shards into ``whole``. Both are flat, and ``shard`` may be a view of ``whole``."""
        if shard.is_cpu:
            return self.all_gather(whole.view(self.size, -1), shard, label)
        return self._start(label, shard, shard.nbytes * (self.size - 1), _GATHER_INTO, whole, shard)

    def sum_shards(self, shard: Tensor, whole: Tensor, spare: Callable[[], Tensor], label: str) -> None:
        """Reduce-scatter ``whole`` into ``shard`` as a sum. ``spare()`` returns scratch memory like ``whole``."""
        if not shard.is_cpu:
            self._start(label, shard, shard.nbytes * (self.size - 1), _SCATTER_SUMS, shard, whole).wait()
            return
        rows, lengths = spare().view(self.size, -1), [shard.nbytes] * self.size
        into, out = rows.view(-1).view(torch.uint8), whole.view(torch.uint8)
        self.all_to_all(into, lengths, out, lengths, shard.nbytes, label).wait()
        shard.copy_(whole.view(self.size, -1)[self.rank])
        for rank in set(range(self.size)) - {self.rank}:
            shard.add_(rows[rank])

    def to_owners(self, mine: Tensor, theirs: Tensor, lengths: list[int], label: str) -> Transfer:
        """Start to send each other rank its ``lengths[rank]`` bytes of ``theirs``. ``mine`` gets a row from each."""
        own = self._but_own([lengths[self.rank]] * self.size)
        return self.all_to_all(mine.view(-1), own, theirs, self._but_own(lengths), max(lengths), label)

    def from_owners(self, theirs: Tensor, mine: Tensor, lengths: list[int], label: str) -> Transfer:
        """Start the reverse of ``to_owners``: send each other rank a row of ``mine``, and receive into ``theirs``."""
        own = self._but_own([lengths[self.rank]] * self.size)
        return self.all_to_all(theirs, self._but_own(lengths), mine.view(-1), own, max(lengths), label)

    def all_to_all(
        self, into: Tensor, received: list[int], out: Tensor, sent: list[int], longest: int, label: str
    ) -> Transfer:
        """Start to send ``sent[rank]`` bytes of ``out`` to each rank, and receive ``received[rank]`` into ``into``.
        A worker's own part may not be copied. ``longest`` is the most that any worker sends to another."""
        leaving = sum(self._but_own(sent))
        if memory := self._memory_for(out):
            incoming, outgoing = (
                [part[:length] for part, length in zip(flat.split(lengths), self._but_own(lengths), strict=True)]
                for flat, lengths in ((into, received), (out, sent))
            )
            return self._queue(label, leaving, memory, partial(memory.all_to_all, incoming, outgoing, longest))
        if self._goes_eagerly(out, longest):
            return self._swap_eagerly(list(into.split(received)), list(out.split(sent)), label)
        if out.is_cpu and self._is_gloo and longest > _SHORT_BYTES:
            return self._swap(list(into.split(received)), list(out.split(sent)), label)
        return self._start(label, out, leaving, "all_to_all_single", into, out, received, sent)

    def broadcast(self, tensor: Tensor, source: int, label: str) -> Transfer:
        sent = tensor.nbytes * (self.size - 1) if self.rank == source else 0
        if memory := self._memory_for(tensor):
            return self._queue(label, sent, memory, partial(memory.broadcast, tensor.view(-1), source))
        return self._start(label, tensor, sent, "broadcast", tensor, src=self.ranks[source])

    def send(self, tensor: Tensor, destination: int, label: str) -> Transfer:
        return self._start(label, tensor, tensor.nbytes, "isend", tensor, dst=self.ranks[destination])

    def receive(self, tensor: Tensor, source: int, label: str) -> Transfer:
        return self._start(label, tensor, 0, "irecv", tensor, src=self.ranks[source])

    def wait_for(self, future: "futures.Future[Result]", label: str) -> Result:
        """Return the result of communication in another thread, with a collective's timeout and errors."""

        self._refuse_after_failure(label)
        self.in_flight += 1
        self._finish(label, partial(wait_for_future, future))
        return future.result()

    def wait_for_device(self, label: str) -> None:
        """Wait until NCCL's results have arrived. Raise if a collective was aborted, as its output is then garbage."""
        with self._stopwatch.timing(Phase.BLOCKED):
            self._watchdog.confirm(partial(self._refuse_after_failure, label))
        self._refuse_after_failure(label)

    def on_host(self, received: Tensor, label: str) -> Tensor:
        """Return a received tensor on the CPU. Raise if its collective was aborted."""
        if received.is_cpu or not self._is_nccl:
            return received.cpu()
        with self._stopwatch.timing(Phase.BLOCKED):
            copy = self._watchdog.read(received, partial(self._refuse_after_failure, label))
        self._refuse_after_failure(label)
        return copy

    def abort_if_stranded(self) -> None:
        """Abort unfinished NCCL collectives after a failure, as one that no peer joins would block the GPU."""
        if self._job.failed and not self._watchdog.is_idle:
            self._job.groups.abort_on_gpus()

    def fail(self, message: str, on_all_workers: bool = False) -> CommunicationError:
        self._failure = message
        self._job.failed = True
        return CommunicationError(message, on_all_workers=on_all_workers)

    def _but_own(self, lengths: list[int]) -> list[int]:
        return [0 if rank == self.rank else length for rank, length in enumerate(lengths)]

    def _swap(self, incoming: list[Tensor], outgoing: list[Tensor], label: str) -> Transfer:
        """Start an all-to-all as receives followed by sends. gloo's own announces its receives only after its data, so
        on a slow link the two directions take turns. Sends and receives cannot be polled or waited for in slices, so a
        tiny collective follows them on the same connections and is watched instead."""
        peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        self._refuse_after_failure(label)
        try:
            works = [dist.irecv(incoming[peer], self.ranks[peer], self.group) for peer in peers]
            works += [dist.isend(outgoing[peer], self.ranks[peer], self.group) for peer in peers]
        except RuntimeError as error:
            raise self.lost(label, error) from error
        marks = torch.zeros((2, self.size), dtype=torch.uint8, device="cpu")
        fence = self._start(label, marks, sum(outgoing[peer].nbytes for peer in peers), "all_to_all_single", *marks)
        self._swaps[fence] = works

        def finish() -> None:
            fence.wait()
            self.in_flight += 1
            self._finish(label, lambda _: [work.wait() for work in self._swaps.pop(fence) if work is not None])

        return Transfer(finish, fence.is_done)

    def _goes_eagerly(self, tensor: Tensor, longest: int) -> bool:
        return self.is_eager and self._is_gloo and tensor.is_cpu and 0 < longest <= eager.LONGEST_BYTES

    def _swap_eagerly(
        self, incoming: list[Tensor], outgoing: list[Tensor], label: str, then: Callable[[], object] = bool
    ) -> Transfer:
        assert self.group is not None
        self.count(label, sum(self._but_own([each.nbytes for each in outgoing])))
        channels = self._job.groups.channels
        try:
            if self.group not in channels:
                channels[self.group] = eager.EagerChannel(self.group)
            future = channels[self.group].swap(incoming, outgoing, then)
        except RuntimeError as error:
            raise self.lost(label, error) from error
        self.in_flight += 1
        self._stopwatch.note_flight(lambda: future.done() or self.is_given_up)
        return Transfer(partial(self._finish, label, partial(wait_for_future, future)), future.done)

    def _memory_for(self, tensor: Tensor) -> SharedMemory | None:
        return self.memory if tensor.is_cpu and tensor.numel() else None

    def _refuse_after_failure(self, label: str) -> None:
        self._job.raise_if_aborted()
        if self.is_given_up:
            raise Interrupted("")
        if self._failure is not None:
            raise CommunicationError(f"Cannot start {label} after an earlier failure: {self._failure}")

    def count(self, label: str, sent: int) -> None:
        self._refuse_after_failure(label)
        self._traffic.collectives += 1
        self.bytes_sent += sent
        self._traffic.bytes_sent += sent
        self._instruments.bytes_within_hosts += sent * self.is_within_host

    def _queue(self, label: str, sent: int, memory: SharedMemory, collective: Callable[[], None]) -> Transfer:
        self.count(label, sent)
        self.in_flight += 1
        return Transfer(partial(self._finish, label, partial(memory.run_until, memory.submit(collective))))

    def _start(self, label: str, tensor: Tensor, sent: int, function: str, *args: object, **kwargs: object) -> Transfer:
        self.count(label, sent)
        if self.size == 1 or tensor.numel() == 0:
            return Transfer()
        paired = function in ("isend", "irecv")
        try:
            work = getattr(dist, function)(*args, group=self.group, **kwargs, **({} if paired else {"async_op": True}))
            if self._is_nccl and tensor.is_cuda:
                return self._watched(label, work, args)
        except RuntimeError as error:
            raise self.lost(label, error) from error
        self.in_flight += 1
        wait = partial(wait_aside if paired else wait_in_slices, work)
        if not tensor.is_cpu and not self._is_gloo:
            wait = partial(wait_on_stream, work, args)
        transfer = Transfer(partial(self._finish, label, wait), work.is_completed)
        self._stopwatch.note_flight(lambda: transfer.is_done() or self.is_given_up)
        return transfer

    def _watched(self, label: str, work: dist.Work, tensors: object) -> Transfer:
        """Return the transfer of an NCCL collective, whose deadline runs from now."""
        assert self.group is not None
        # NCCL may not notice a dead peer. In an elastic job the heartbeats do.
        probed = None if self._job.is_elastic else self._job.groups.any_on_gloo()
        deadline = Deadline(self._job, label, self._timeout, probed)

        def check() -> None:
            try:
                if not self.is_given_up:
                    deadline.check()
            except CommunicationError:
                raise
            except RuntimeError as error:
                raise CommunicationError(self._describe_loss(label, error)) from error

        def finish() -> None:
            self._watchdog.awaited += 1
            self._finish(label, partial(wait_on_stream, work, tensors))

        self._stopwatch.note_stream_flight(self._watchdog.watch(self.group, work, check, deadline.end))
        self.in_flight += 1
        transfer = Transfer(finish, work.is_completed)
        transfer.is_on_stream = True
        return transfer

    def _finish(self, label: str, wait: Callable[[Callable[[], None]], object]) -> None:
        deadline = Deadline(self._job, label, self._timeout, self.group if self._is_gloo else None)
        told: list[Callable[[bool], None]] = []

        def on_slice() -> None:
            self._job.raise_if_aborted()
            if self.is_given_up:
                raise Interrupted("")
            for listener in self.long_wait_listeners[len(told) :]:
                listener(True)
                told.append(listener)
            try:
                deadline.check()
            except CommunicationError as error:
                raise self.fail(str(error)) from None

        try:
            if self.is_given_up:
                raise Interrupted("")
            with self._stopwatch.timing(Phase.BLOCKED):
                wait(on_slice)
        except CommunicationError:
            raise
        except RuntimeError as error:
            raise self.lost(label, error) from error
        except BaseException:
            self.fail(f"{label} was interrupted.")
            raise
        finally:
            self._traffic.seconds_waited += deadline.waited
        self.in_flight -= 1
        for listener in told:
            listener(False)
        deadline.end()

    def lost(self, label: str, error: Exception) -> CommunicationError:
        self._job.raise_if_aborted()  # Then the error is only its consequence.
        self._failure = self._describe_loss(label, error)
        return self._job.lost(self._failure, self.alarm)

    def _describe_loss(self, label: str, error: Exception) -> str:
        cause = self._job.store.first_failure() or f"Another worker has ended or is cut off ({first_line(error)})"
        return f"Worker {self._job.placement.rank} could not finish {label}. {cause}"
