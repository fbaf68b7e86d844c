"""Brings the results of Ray's calls to the driver's one thread."""

from __future__ import annotations

import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class Inbox:
    """Unlike `ray.wait`, it can be woken, and its cost doesn't grow with the number of open calls."""

    def __init__(self) -> None:
        self._done: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def expect(
        self, call: Any, on_result: Callable[[Any], object], on_error: Callable[[BaseException], object]
    ) -> None:
        # Ray forgets a result once nothing refers to its call.
        def deliver(future: Future[Any], held: Any = call) -> None:
            error = future.exception()
            on_result(future.result()) if error is None else on_error(error)

        call.future().add_done_callback(lambda future: self._done.put(lambda: deliver(future)))

    def deliver(self, timeout: float) -> None:
        """Run the callbacks of the calls that are done, waiting at most `timeout` seconds for the first."""
        with suppress(queue.Empty):
            self._done.get(timeout=timeout)()
        for _ in range(self._done.qsize()):
            self._done.get()()

    def wake(self) -> None:
        self._done.put(lambda: None)
