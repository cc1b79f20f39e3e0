"""One process group, with a deadline and a count on every collective."""

import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from lightning_distrain.cluster.job import Job
from lightning_distrain.cluster.rendezvous import first_line
from lightning_distrain.errors import CommunicationError

# Signal handlers, Ctrl-C among them, run only between the slices of a wait.
_SLICE = timedelta(seconds=0.2)
_POST_AFTER_SECONDS = 5.0
_DIRECT_GATHER_BYTES = 1 << 20


@dataclass
class Traffic:
    """What this worker has communicated."""

    collectives: int = 0
    bytes_sent: int = 0
    """Payload that left this worker, as the ring algorithms send it. TCP's own headers are not counted."""
    seconds_waited: float = 0.0
    """Time blocked in collectives. Transfers that were hidden behind other work add nothing."""


class Transfer:
    """A collective in flight."""

    def __init__(self, channel: "Channel", label: str, work: dist.Work | None, on_host: bool) -> None:
        self._channel, self._label, self._work, self._on_host = channel, label, work, on_host

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            self._channel.finish(work, self._label, self._on_host)


class Channel:
    """Starts collectives without checking them: every worker must make the same calls in the same order.

    After a failure the channel refuses all further calls, as its workers are no longer in step.
    """

    def __init__(self, job: Job, group: dist.ProcessGroup, timeout: float, traffic: Traffic) -> None:
        self.group = group
        self.rank, self.size = job.placement.rank, job.placement.world_size
        self.in_flight = 0
        self.bytes_sent = 0
        self._job, self._timeout, self._traffic = job, timeout, traffic
        self._failure: str | None = None

    def all_reduce(self, tensor: Tensor, label: str, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Transfer:
        sent = 2 * tensor.nbytes * (self.size - 1) // self.size
        return self._start(label, tensor, sent, "all_reduce", tensor, op=op)

    def all_gather(self, rows: Tensor, tensor: Tensor, label: str) -> Transfer:
        """Fills ``rows[rank]`` with each worker's ``tensor``, which has one dimension."""
        sent = tensor.nbytes * (self.size - 1)
        if not tensor.is_cpu and self.size > 1:
            return self._start(label, tensor, sent, "all_gather", list(rows), tensor)
        # gloo's all-gather goes round a ring, and through a temporary. Sending to each peer directly takes one hop.
        if self.size <= 2:
            rows[self.rank].copy_(tensor)
            lengths = [0 if rank == self.rank else len(tensor) for rank in range(self.size)]
            return self._start(label, tensor, sent, "all_to_all_single", rows[-1 - self.rank], tensor, lengths, lengths)
        if sent <= _DIRECT_GATHER_BYTES:
            return self._start(label, tensor, sent, "all_to_all_single", rows, tensor.repeat(self.size, 1))
        return self._start(label, tensor, sent, "all_gather", list(rows), tensor)

    def broadcast(self, tensor: Tensor, source: int, label: str) -> Transfer:
        sent = tensor.nbytes * (self.size - 1) if self.rank == source else 0
        return self._start(label, tensor, sent, "broadcast", tensor, src=source)

    def send(self, tensor: Tensor, destination: int, label: str) -> Transfer:
        return self._start(label, tensor, tensor.nbytes, "isend", tensor, dst=destination)

    def receive(self, tensor: Tensor, source: int, label: str) -> Transfer:
        return self._start(label, tensor, 0, "irecv", tensor, src=source)

    def finish(self, work: dist.Work, label: str, on_host: bool) -> None:
        start = time.monotonic()
        try:
            if on_host:
                self._wait_in_slices(work, label, start)
            else:
                work.wait()  # Orders the stream without blocking; NCCL's watchdog enforces the deadline.
        except CommunicationError:
            raise
        except RuntimeError as error:
            raise self._lost(label, error) from error
        except BaseException:
            self.fail(f"{label} was interrupted.")
            raise
        finally:
            self._traffic.seconds_waited += time.monotonic() - start
        self.in_flight -= 1

    def fail(self, message: str, on_all_workers: bool = False) -> CommunicationError:
        self._failure = message
        self._job.failed = True
        return CommunicationError(message, on_all_workers=on_all_workers)

    def _start(self, label: str, tensor: Tensor, sent: int, function: str, *args: object, **kwargs: object) -> Transfer:
        if self._failure is not None:
            raise CommunicationError(f"Cannot start {label} after an earlier failure: {self._failure}")
        self._traffic.collectives += 1
        if self.size == 1 or tensor.numel() == 0:
            return Transfer(self, label, None, on_host=True)
        self.bytes_sent += sent
        self._traffic.bytes_sent += sent
        paired = function in ("isend", "irecv")
        try:
            work = getattr(dist, function)(*args, group=self.group, **kwargs, **({} if paired else {"async_op": True}))
        except RuntimeError as error:
            raise self._lost(label, error) from error
        self.in_flight += 1
        # A timed wait on gloo's send or receive closes the connection, so those rely on the group's own deadline.
        return Transfer(self, label, work, on_host=tensor.is_cpu and not paired)

    def _wait_in_slices(self, work: dist.Work, label: str, start: float) -> None:
        board, posted = self._job.noticeboard, False
        while True:
            try:
                work.wait(_SLICE)
                break
            except RuntimeError:
                if work.is_completed():
                    work.wait()  # Raises unless it was only the slice that ran out.
                    break
            waited = time.monotonic() - start
            if not posted and waited > min(_POST_AFTER_SECONDS, self._timeout / 4):
                board.post_waiting(label)
                posted = True
            if waited > self._timeout:
                places = board.whereabouts() or "the first host does not answer"
                raise self.fail(
                    f"Worker {self.rank} waited in {label} for more than timeouts.collective={self._timeout:g} s: "
                    f"{places}."
                )
        if posted:
            board.post_waiting("")

    def _lost(self, label: str, error: Exception) -> CommunicationError:
        cause = self._job.noticeboard.first_failure() or f"Another worker has ended or is cut off ({first_line(error)})"
        return self.fail(f"Worker {self.rank} could not finish {label}. {cause}")
