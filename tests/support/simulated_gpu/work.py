"""One NCCL collective, from its launch to the delivery of its results.

It runs over gloo, on copies of its tensors. The results reach the real tensors only when a stream that has waited for
it runs its next kernel.
"""

import os
import queue
import sys
import threading
import time
import zlib
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from simulated_gpu import counts, races, streams
from simulated_gpu.races import Violation
from simulated_gpu.shim import on_host

_GARBAGE = 0x7B
_SIGABRT_STATUS = 134
any_abort = threading.Event()


@cache
def _device_queue():
    """Return the queue of a thread that runs one collective at a time, over all communicators, as a GPU may.

    Workers that use their communicators in different orders then deadlock.
    """
    calls = queue.SimpleQueue()

    def serve():
        while True:
            calls.get()()

    threading.Thread(target=serve, name="nccl", daemon=True).start()
    return calls


def stall_collectives():
    """Have this worker's GPU start no further collective until a communicator is aborted. Its host goes on."""
    _device_queue().put(any_abort.wait)


class Work(dist.Work):
    def __init__(self, group, name, signature, inputs, outputs):
        """All ranks must give the same ``signature``."""
        super().__init__()
        streams.access(signature, inputs, outputs)
        self.signature, self.has_ended, self.ended_at = signature, threading.Event(), 0.0
        self.reads, self.writes = list(map(races.extent, inputs)), list(map(races.extent, outputs))
        self.group, self.is_aborted, self.is_delivered = group, False, False
        self._name, self._bytes = name, sum(each.nbytes for each in inputs)
        self._inputs, self._outputs = inputs, outputs
        self._input_storages = [StorageWeakRef(each.untyped_storage()) for each in inputs]
        self._violation, self._is_awaited, self._delivering = None, False, threading.Lock()
        self._completion = streams.Completion("Work.is_completed")
        with torch.inference_mode(False):
            self._sent, self._received = ([on_host(each).clone() for each in part] for part in (inputs, outputs))
        counts.note("collectives", name, self._bytes)
        races.in_flight.append(self)

    def start_collective(self, post):
        """Queue ``post(gloo, inputs, outputs)``, which starts the collective on gloo and returns gloo's work."""

        def run():
            if self._ranks_agree():
                post(self.group.gloo, self._sent, self._received).wait()
            else:
                self._violation = Violation(f"the ranks are in different collectives, this one in {self.signature}")

        _device_queue().put(partial(self._run, run))

    def start_point_to_point(self, post):
        """Post a send or a receive at once, so that they match in program order."""
        try:
            wait = post(self.group.gloo, self._sent, self._received).wait
        except RuntimeError:
            wait = self._hang_until_aborted
        threading.Thread(target=self._run, args=(wait,), daemon=True).start()

    def is_completed(self):
        return self._completion.answer(self.has_ended.is_set())

    def wait(self, timeout=None):
        """Make the current stream wait, and the host too if the group has blocking waits."""
        if self.group.waits_block:
            counts.note("host_waits", "Work.wait")
            self.has_ended.wait()
        stream = streams.current_stream()
        if stream is streams.DEFAULT and not self.is_delivered and any(each.expired() for each in self._input_storages):
            raise Violation(f"an input of {self.signature} was freed before the stream waited")
        stream.wait_for([self])
        self._inputs = None  # torch lets go of them at the first wait, on whichever stream.
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(list(self._outputs))
        return future

    def note_default_stream_waits(self):
        if not self._is_awaited:
            self._is_awaited = True
            counts.note("awaited", self._name, self._bytes)

    def deliver(self):
        """Block until the collective has ended, and write its outputs. An abort leaves garbage in them."""
        self.has_ended.wait()
        if self._violation is not None:
            raise self._violation
        with self._delivering, torch.inference_mode():
            if self.is_delivered:
                return
            for output, result in zip(self._outputs, self._received, strict=True):
                if self.is_aborted and output.numel():
                    on_host(output).view(-1).view(torch.uint8).fill_(_GARBAGE)
                else:
                    on_host(output).copy_(result)
            self.is_delivered = True
            races.in_flight.remove(self)

    def _run(self, transfer):
        try:
            transfer()
        except RuntimeError:
            self._hang_until_aborted()
        self.ended_at = time.perf_counter()
        self.has_ended.set()

    def _ranks_agree(self):
        own = torch.tensor([zlib.crc32(self.signature.encode())])
        marks = [torch.empty_like(own) for _ in range(self.group.size())]
        self.group.gloo.allgather([marks], [own]).wait()
        return all(mark == own for mark in marks)

    def _hang_until_aborted(self):
        """NCCL does not notice a lost peer. Its kernel spins until an abort, or until the watchdog ends the process."""
        if not self.group.aborted.wait(self.group.timeout_seconds if self.group.has_watchdog else None):
            print(f"Watchdog caught collective operation timeout: {self.signature}", file=sys.stderr, flush=True)
            os._exit(_SIGABRT_STATUS)
        self.is_aborted = True
