"""A real Ray cluster on loopback, whose nodes are ended by process id.

`ray start` joins no second node under the setting that keeps Ray on loopback. So this file, run as a script,
starts them with Ray's `cluster_utils`, and the process that uses the cluster need not import Ray.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

MARK = "LOOPBACK_NODE"
# So that Ray notices a dead node in a few seconds, and still bears with a busy machine.
_HEALTH = {
    "health_check_initial_delay_ms": 10_000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 6,
}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Cluster:
    """`env` must keep Ray on loopback. A node's name is in the variable `MARK` of every process on it."""

    def __init__(self, env):
        self.env = {**env, "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        """A driver needs it too: Ray admits only those who hold the cluster's token."""
        self.address = None
        self._keeper = subprocess.Popen(
            [sys.executable, __file__],
            env=self.env,
            cwd=self.env["HOME"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add_node(self, name, folder=None, **options):
        """The first is the head. `folder` is the node's working directory."""
        print(
            json.dumps([name, str(folder or self.env["HOME"]), options]), file=self._keeper.stdin, flush=True
        )
        self.address = self._keeper.stdout.readline().strip()
        assert self.address, f"the node {name} did not start"

    def processes(self, name=None):
        """The live processes of one node, or of all, wherever they have detached to."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                ours = variables.get("RAY_AUTH_TOKEN") == self.env["RAY_AUTH_TOKEN"] and MARK in variables
                if ours and name in (None, variables[MARK]):
                    # Ray's workers write their titles over their variables.
                    found.update([process, *process.children(recursive=True)])
        return list(filter(lives, found))

    def kill(self, name=None):
        """As a power cut would: no process on the node sees another die."""
        doomed = set()
        while fresh := set(self.processes(name)) - doomed:
            for process in fresh:
                with suppress(psutil.Error):
                    process.suspend()
            doomed |= fresh
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        wait_until(lambda: not any(map(lives, doomed)))

    def close(self):
        self.kill()
        self._keeper.kill()
        self._keeper.communicate()
        assert not self.processes()


def lives(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def keep():
    """Start a node for each line of standard input. When that ends, as with a killed test run, so do they."""
    from ray.cluster_utils import Cluster

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Ray's workers otherwise give way to whatever else the machine runs.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    cluster = Cluster()
    for line in sys.stdin:
        os.environ[MARK], folder, options = json.loads(line)
        os.chdir(folder)
        head = {"_system_config": _HEALTH, "include_dashboard": False} if cluster.head_node is None else {}
        cluster.add_node(node_ip_address="127.0.0.1", **head, **options)
        print(cluster.address, file=answers, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    keep()
