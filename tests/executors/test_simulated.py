import pytest
from executors.contract import ExecutorContract

from tunefork._executors.simulated import SimulatedExecutor


class TestSimulated(ExecutorContract):
    @pytest.fixture
    def make_executor(self):
        return lambda program, on_demand: SimulatedExecutor(program, workers=2)
