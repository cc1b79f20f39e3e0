"""Requests that one worker makes and all workers act on at the same step, such as the request to stop."""

from collections.abc import Iterable

STOP, FINISH, REQUEUE, ADMIT, TUNE = "stop", "finish", "requeue", "admit", "tune"


class Signals:
    """Tracks requests. Each travels in the header of the next exchange, so agreeing needs no extra collective."""

    def __init__(self) -> None:
        self.pending: set[str] = set()
        """This worker's requests that the others have not heard yet."""
        self.agreed: set[str] = set()
        """The requests that all workers have heard, and not yet acted on."""

    def request(self, name: str) -> None:
        """Ask all workers to act. A signal handler or another thread may call this."""
        self.pending.add(name)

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
