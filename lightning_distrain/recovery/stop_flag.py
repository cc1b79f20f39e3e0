"""Tells the other workers of a signal during an evaluation, which has no exchange for the request to travel in."""

import time

from lightning_distrain.membership.job import Job

POLL_SECONDS = 1.0


class StopFlag:
    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, f"{name}/stop"
        self._asked_at = time.monotonic()

    def raise_it(self) -> None:
        """Set the flag without waiting, so that a signal handler may call this."""
        self._job.store.raise_flag(self._name)

    def is_raised(self) -> bool:
        """Return whether the flag is set. Ask the job's store once in ``POLL_SECONDS``, and return False in between."""
        if time.monotonic() - self._asked_at < POLL_SECONDS:
            return False
        self._asked_at = time.monotonic()
        return self._job.store.has_flag(self._name)
