"""Starts a new interpreter in its role: a clean template, an attempt's main process, or a further rank."""

from __future__ import annotations

import os
import signal
import sys
import threading

from tunefork._worker import attempt, session, surroundings

ROLE_VARIABLE = "TUNEFORK_ROLE"


def enter() -> None:
    # Taken out, so that a process which this one starts through the same entry point is a further rank.
    role = os.environ.pop(ROLE_VARIABLE, "rank")
    if role == "template":
        from tunefork._worker.template import serve_clean

        serve_clean()
    surroundings.own_standard_streams()
    current = session.begin(None, None, main=role == "main")
    if role == "rank":
        attempt.run_further_rank(current)
    _watch_driver()
    surroundings.limit_threads(current.packed.threads)
    try:
        surroundings.set_run_environment(current.job())
    except Exception as error:
        current.fail(error)
        sys.exit(1)
    attempt.run_attempt(current)


def _watch_driver() -> None:
    """Standard input is a pipe that the driver holds open, so it ends when the driver does."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        import psutil

        os.read(pipe, 1)
        for process in psutil.Process().children(recursive=True):
            try:
                process.kill()
            except psutil.Error:
                continue
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    threading.Thread(target=wait, name="tunefork-watch", daemon=True).start()
