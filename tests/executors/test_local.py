import os
import pickle
import socket

import pytest
from executors.contract import Driver, ExecutorContract, counting, job_for

from tunefork._executors.local.executor import LocalExecutor
from tunefork._executors.local.machine import Slots
from tunefork._worker.protocol import ADDRESS_VARIABLE, TOKEN_BYTES, Resources, frame


class TestLocal(ExecutorContract):
    @pytest.fixture(params=["auto", "spawn"])
    def make_executor(self, request, monkeypatch):
        monkeypatch.setenv("TUNEFORK_START_METHOD", request.param)
        return lambda program, on_demand: LocalExecutor(job_for(program, on_demand), Slots(cpus=2))


def test_the_channel_is_private_and_unpickles_nothing_without_the_token(tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    executor = LocalExecutor(job_for(counting()), Slots(cpus=1))
    executor.open(Resources())
    try:
        address = executor._board.environment[ADDRESS_VARIABLE]
        assert os.stat(os.path.dirname(address)).st_mode & 0o077 == 0
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(address)
            stranger.sendall(bytes(TOKEN_BYTES) + frame(Trace()))
            driver = Driver(executor, tmp_path)
            driver.start("a", {})
            assert driver.next("a").metrics["count"] == 1
            assert stranger.recv(1) == b""
    finally:
        executor.close()
    assert not (tmp_path / "unpickled").exists()
    pickle.loads(pickle.dumps(Trace()))
    assert (tmp_path / "unpickled").exists()
