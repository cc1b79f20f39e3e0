"""The time limit of one collective, and the message that says who waited where."""

import time

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError
from lightning_distrain.membership.elastic.process_groups import has_lost_a_connection
from lightning_distrain.membership.job import Job

_POST_AFTER_SECONDS = _PROBE_SECONDS = 5.0


class Deadline:
    def __init__(self, job: Job, label: str, timeout: float, probed: dist.ProcessGroup | None) -> None:
        """Start the clock. ``probed`` is a gloo group in which a closed connection means that a peer is gone."""
        self._job, self._store, self._label, self._timeout, self._probed = job, job.store, label, timeout, probed
        self._start, self._next_probe = time.monotonic(), _PROBE_SECONDS
        self._is_posted = self._was_broken = False

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    def check(self) -> None:
        """Raise ``CommunicationError`` if the time is up, or a bare ``RuntimeError`` if a peer is gone."""
        waited = self.waited
        if not self._is_posted and waited > min(_POST_AFTER_SECONDS, self._timeout / 4):
            self._store.post_waiting(self._label)
            self._is_posted = True
        if waited > self._next_probe and self._probed is not None:
            # gloo misses a break in mid-transfer. Raise one probe later, as the peer may merely have finished.
            if self._was_broken:
                raise RuntimeError("a connection has closed")
            self._next_probe, self._was_broken = waited + _PROBE_SECONDS, has_lost_a_connection(self._probed)
        if waited > self._timeout:
            places = self._store.whereabouts() or "the first host does not answer"
            raise CommunicationError(
                f"Worker {self._job.placement.rank} waited in {self._label} for more than "
                f"timeouts.collective={self._timeout:g} s: {places}."
            )

    def end(self) -> None:
        """Tell the others that this worker no longer waits."""
        if self._is_posted:
            self._store.post_waiting("")
