"""Whether a fork of this process is known to be sound."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings

# jemalloc, which pyarrow brings, handles its thread across a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


def fork_is_safe() -> bool:
    """A fork has only the calling thread, and hangs when it waits on a pool whose threads stayed behind.

    So any other thread rules it out, whichever library owns it. So does a GPU that has been opened.
    """
    if sys.platform != "linux" or threading.active_count() > 1 or _gpu_is_open():
        return False
    if not _other_threads():
        return True
    # OpenBLAS ends its threads whenever the process forks, and starts them again when needed.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        os._exit(0)
    try:
        os.waitpid(child, 0)
    except ChildProcessError:
        return False
    for _ in range(5):
        if not _other_threads():
            return True
        time.sleep(0.002)
    return False


def _other_threads() -> bool:
    for task in os.listdir("/proc/self/task"):
        if int(task) != threading.get_native_id():
            try:
                with open(f"/proc/self/task/{task}/comm") as file:
                    if file.read().strip() not in _HARMLESS_THREADS:
                        return True
            except OSError:
                continue
    return False


def _gpu_is_open() -> bool:
    for number in os.listdir("/proc/self/fd"):
        try:
            if os.readlink(f"/proc/self/fd/{number}").startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")):
                return True
        except OSError:
            continue
    return False
