"""Passes the signals that stop a job to the hand-written loop that is running, of all that a script runs in turn."""

from collections.abc import Callable
from functools import partial

from lightning_distrain.membership.process import STOP_SIGNALS, handle_unless_taken

_received: list[int] = []
_listeners: list[Callable[[int], None]] = []


def listen(listener: Callable[[int], None], takes_over: bool) -> None:
    """Call ``listener`` for each such signal, also for those that came too late for an earlier loop.

    Unless it ``takes_over``, an earlier listener stays in its place.
    """
    if takes_over or not _listeners:
        _listeners[:] = [listener]
        for number in list(_received):
            listener(number)
    # The handlers stay, because the launcher repeats a signal that was sent to the whole process group.
    for number in STOP_SIGNALS:
        handle_unless_taken(number, partial(_pass_on, number))


def _pass_on(number: int) -> None:
    _received.append(number)
    _listeners[0](number)
