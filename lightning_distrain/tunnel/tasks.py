"""Background tasks that end together."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Tasks:
    """Keeps running tasks alive, as the event loop refers to them only weakly."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()
