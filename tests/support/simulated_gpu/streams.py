"""Streams and events.

Kernels run at once, in the thread that launches them, and only collectives run in the background. So a stream is just
the list of the collectives that its next kernel must wait for.
"""

import sys
import threading
import time
from contextlib import contextmanager

import torch

from simulated_gpu import counts, downloads, races

_thread = threading.local()
_launches = 0


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.awaited = device, []

    def wait_for(self, works):
        for work in works:
            if self is DEFAULT:
                work.note_default_stream_waits()
            if not work.is_delivered and work not in self.awaited:
                self.awaited.append(work)

    def wait_stream(self, other):
        self.wait_for(other.pending())

    def wait_event(self, event):
        self.wait_for(event.awaited)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        if is_idle := all(work.has_ended.is_set() for work in self.pending()):
            downloads.deliver()
        return is_idle

    def synchronize(self):
        counts.note_blocking_call("Stream.synchronize")
        self.catch_up()
        downloads.deliver()

    def is_capturing(self):
        return False

    def pending(self):
        self.awaited = [work for work in self.awaited if not work.is_delivered]
        return list(self.awaited)

    def catch_up(self):
        """Block until the collectives that this stream waits for have delivered their results."""
        for work in self.pending():
            work.deliver()


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", DEFAULT)


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def on_stream(stream):
    previous = current_stream()
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def synchronize(device=None):
    DEFAULT.synchronize()
    for work in list(races.in_flight):
        work.has_ended.wait()


def access(name, reads, writes):
    """Order an access to GPU memory after all that the current stream waits for, and raise if it is still a race."""
    current_stream().catch_up()
    races.check(name, reads, writes)


def launch(name, reads=(), writes=()):
    """Count one kernel on the current stream. Call it before touching the tensors through ``on_host``."""
    global _launches
    _launches += 1
    counts.note("launches", name)
    access(name, reads, writes)


class Completion:
    """Answers the host's question whether the GPU has passed some point, and counts asking in a loop as a wait.

    A loop would end at once here. So while counting, the GPU lags: until the next launch, the first answer is no.
    """

    def __init__(self, name):
        self.was_seen = False
        self._name, self._launches, self._asker, self._is_counted = name, _launches, None, False

    def answer(self, is_complete):
        if counts.is_counting() and not self.was_seen:
            asker = sys._getframe(2)
            if asker is self._asker and not self._is_counted:
                self._is_counted = True
                counts.note("host_waits", self._name)
            is_complete &= self._asker is not None or _launches > self._launches
            self._asker = None if is_complete else asker
        self.was_seen |= is_complete
        return is_complete


class Event:
    def __init__(self, device=None, **options):
        self.awaited, self._recorded_at, self._completion = [], 0.0, Completion("Event.query")
        self._completion.was_seen = True

    def record(self, stream=None):
        self.awaited, self._recorded_at = (stream or current_stream()).pending(), time.perf_counter()
        self._completion = Completion("Event.query")

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        if is_complete := self._completion.answer(self._is_complete()):
            downloads.deliver(self._recorded_at)
        return is_complete

    def synchronize(self):
        if not self._completion.was_seen:
            counts.note("host_waits", "Event.synchronize")
        for work in self.awaited:
            work.has_ended.wait()
        self._completion.was_seen = True
        downloads.deliver(self._recorded_at)

    def elapsed_time(self, end):
        if not (self._is_complete() and end._is_complete()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._completed_at() - self._completed_at())

    def _is_complete(self):
        return all(work.has_ended.is_set() for work in self.awaited)

    def _completed_at(self):
        return max([self._recorded_at, *(work.ended_at for work in self.awaited)])


def install():
    torch.cuda.Stream, torch.cuda.Event, torch.Event = Stream, Event, Event
    torch.cuda.stream, torch.cuda.default_stream = on_stream, lambda device=None: DEFAULT
    for module in (torch.cuda, torch.accelerator):
        module.current_stream, module.set_stream, module.synchronize = current_stream, set_stream, synchronize
