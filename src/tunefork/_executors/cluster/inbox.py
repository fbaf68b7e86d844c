"""The driver's open calls to Ray, and what to do when each is done."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import ray

_FEW_CALLS = 4


class Inbox:
    """It waits in the driver's own thread: futures would add two hand-overs between threads to each report."""

    def __init__(self) -> None:
        self._open: dict[Any, tuple[Callable[[Any], object], Callable[[BaseException], object]]] = {}

    def expect(
        self, call: Any, on_result: Callable[[Any], object], on_error: Callable[[BaseException], object]
    ) -> None:
        self._open[call] = on_result, on_error

    def deliver(self, timeout: float) -> None:
        """Run the callbacks of calls that are done, waiting at most `timeout` seconds for the first."""
        calls = list(self._open)
        if not calls:
            time.sleep(timeout)
            return
        done, _ = ray.wait(calls, timeout=timeout)
        if done and len(calls) > _FEW_CALLS:
            # A wait costs more the more calls there are, so it should then bring all that it can.
            done, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        for call in done:
            on_result, on_error = self._open.pop(call)
            try:
                result = ray.get(call)
            except Exception as error:
                on_error(error)
            else:
                on_result(result)
