"""Passes the signals that stop a job to the hand-written loops, of which a script may run several in turn."""

from collections.abc import Callable
from functools import partial
from weakref import WeakMethod

from lightning_distrain.membership.process import STOP_SIGNALS, handle_unless_taken

_received: list[int] = []
_listeners: list[WeakMethod[Callable[[int], None]]] = []


def listen(listener: Callable[[int], None]) -> None:
    """Call ``listener`` for each such signal, also for those that no earlier loop has obeyed."""
    _listeners.append(WeakMethod(listener))
    for number in list(_received):
        listener(number)
    # The handlers stay, because the launcher repeats a signal that was sent to the whole process group.
    for number in STOP_SIGNALS:
        handle_unless_taken(number, partial(_pass_on, number))


def note_obeyed() -> None:
    _received.clear()


def _pass_on(number: int) -> None:
    _received.append(number)
    for listener in filter(None, [each() for each in _listeners]):
        listener(number)
