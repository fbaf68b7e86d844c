"""The contract, for the cluster at CLUSTER_ADDRESS. test_cluster.py runs it in a process of its own, so that
Ray's threads and signal handlers stay out of the other tests'."""

import os

import pytest
from executors.contract import ExecutorContract, job_for

import tunefork
from tunefork._executors.cluster.executor import ClusterExecutor


@pytest.fixture(scope="module", autouse=True)
def connected():
    tunefork.init(os.environ["CLUSTER_ADDRESS"])
    yield
    tunefork.shutdown()


class TestCluster(ExecutorContract):
    @pytest.fixture
    def make_executor(self, tmp_path):
        return lambda program, on_demand: ClusterExecutor(job_for(program, on_demand), tmp_path)
