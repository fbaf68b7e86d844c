import os
import subprocess
import sys

import pytest

from tunefork._errors import FolderError
from tunefork._store.lock import Lock, is_held

HOLDER = """
import os, pathlib, sys
from tunefork._store.lock import Lock
Lock(pathlib.Path(sys.argv[1]))
if hasattr(os, "fork") and os.fork():
    sys.stdin.read()
print("held", flush=True)
sys.stdin.read()
"""


def test_a_second_driver_is_refused_by_name_even_in_the_same_process(tmp_path):
    lock = Lock(tmp_path)
    with pytest.raises(FolderError, match=f"in use by process {os.getpid()} on "):
        Lock(tmp_path)
    assert is_held(tmp_path) and is_held(tmp_path)
    lock.release()
    Lock(tmp_path).release()


def test_a_killed_drivers_lock_is_free_though_its_fork_lives(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        assert is_held(tmp_path)
        holder.kill()
        holder.wait()
        assert not is_held(tmp_path)
        Lock(tmp_path).release()


def test_looking_at_the_lock_writes_nothing(tmp_path):
    assert not is_held(tmp_path)
    assert not list(tmp_path.iterdir())
