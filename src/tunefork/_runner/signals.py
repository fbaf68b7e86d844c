"""Turns Ctrl-C and a batch scheduler's SIGTERM into an orderly stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def interrupting(interrupt: Callable[[str], None]) -> Iterator[None]:
    """Within the block the first signal calls `interrupt` with its name. A second Ctrl-C raises, as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard = False

    def handle(number: int, frame: object) -> None:
        nonlocal heard
        if heard and number == signal.SIGINT:
            raise KeyboardInterrupt
        heard = True
        interrupt(signal.Signals(number).name)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal stops the run in good order too, but not under nohup.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
