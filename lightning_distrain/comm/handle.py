"""Asynchronous calls: a thread that runs them in order, and the handle that the caller gets."""

import asyncio
import queue
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Handle(Generic[Result]):
    """A collective that runs in the background. ``wait()`` or ``await`` returns its result or raises its error."""

    def __init__(self, future: "futures.Future[Result]") -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Result:
        return self._future.result()

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self._future).__await__()


class CallQueue:
    """Runs calls one after another. Its thread is a daemon, so a call that waits for a peer cannot delay an exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: futures.Future[Any] | None = None

    def submit(self, call: Callable[[], Result]) -> "futures.Future[Result]":
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="distrain-collectives", daemon=True)
            self._thread.start()
        future: futures.Future[Result] = futures.Future()
        future.set_running_or_notify_cancel()  # The peers count on this call, so it cannot be cancelled.
        self._last = future
        self._calls.put((call, future))
        return future

    def drain(self) -> None:
        """Wait for all submitted calls, so that a blocking call keeps its place in the order."""
        if self._last is not None and threading.current_thread() is not self._thread:
            futures.wait([self._last])
            self._last = None

    def close(self) -> None:
        """Let the thread end after the calls that are already submitted."""
        self._calls.put(None)

    def _run(self) -> None:
        while entry := self._calls.get():
            call, future = entry
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del entry, call, future
