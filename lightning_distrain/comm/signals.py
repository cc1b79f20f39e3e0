"""Requests that one worker makes and all workers act on at the same step, such as the request to stop."""

import time
from collections.abc import Iterable

from lightning_distrain.membership.job import Job

POLL_SECONDS = 1.0
STOP, FINISH, REQUEUE, ADMIT, TUNE = "stop", "finish", "requeue", "admit", "tune"


class Signals:
    """Tracks requests. Each travels in the header of the next exchange, so agreeing needs no extra collective.

    An evaluation has no exchanges. So a request to stop is also left in the job's store, where evaluations look for it.
    """

    def __init__(self, job: Job, prefix: str) -> None:
        self._job, self._stop_key, self._asked_at = job, f"{prefix}/stop", time.monotonic()
        self.pending: set[str] = set()
        """This worker's requests that the others have not heard yet."""
        self.agreed: set[str] = set()
        """The requests that all workers have heard, and not yet acted on."""

    def request(self, name: str) -> None:
        """Ask all workers to act. A signal handler or another thread may call this."""
        self.pending.add(name)

    def request_stop(self) -> None:
        """Ask all workers to stop, including those that are evaluating. A signal handler may call this."""
        self.request(STOP)
        self._job.store.raise_flag(self._stop_key)

    def is_stop_requested(self) -> bool:
        """Return whether any worker is known to want a stop. It asks the job's store once in ``POLL_SECONDS``."""
        if self.is_known(STOP) or time.monotonic() - self._asked_at < POLL_SECONDS:
            return self.is_known(STOP)
        self._asked_at = time.monotonic()
        return self._job.store.has_flag(self._stop_key)

    def agree(self, *requests: Iterable[str]) -> None:
        """Record the requests of an exchange. Every worker must pass the same."""
        self.agreed.update(*requests)
        self.pending -= self.agreed

    def is_known(self, name: str) -> bool:
        """Return whether this worker has made the request or has heard it."""
        return name in self.pending or name in self.agreed

    def take(self, name: str) -> bool:
        """Return whether all workers have heard the request, and if so, clear it."""
        if is_agreed := name in self.agreed:
            self.pending.discard(name)
            self.agreed.discard(name)
        return is_agreed
