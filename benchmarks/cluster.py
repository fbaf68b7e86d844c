"""Trials a second and the cost of a report, beside Ray Tune on the same cluster of two nodes. Linux.

    python benchmarks/cluster.py [--trials 200] [--reports 1000] [--runs 3]

Both nodes are on this machine, on loopback, with one CPU each. Ray Tune has reuse_actors=True and verbose=0,
and on both sides a trial's folder gets result.json and progress.csv but no TensorBoard file. The sides take
turns, each run in a new driver that first warms up with a search of two trials.

Trials a second: trials that report once, over the time of the whole fit(), so starting the workers counts.
A report: the mean time of tune.report, as one trial measures it. The medians of the runs are printed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

SIDES = ("tunefork", "ray")


def measure(storage: str, side: str, address: str, trials: int, reports: int) -> dict[str, float]:
    if side == "ray":
        import ray as tuner
        from ray import tune
        from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

        loggers = [CSVLoggerCallback, JsonLoggerCallback]
    else:
        import tunefork as tuner
        from tunefork import tune

        loggers = []

    def once(config):
        tune.report({"score": 1})

    def often(config):
        tune.report({"score": 0})
        start = time.perf_counter()
        for step in range(reports):
            tune.report({"score": step})
        tune.report({"score": (time.perf_counter() - start) / reports})

    def search(trainable, samples):
        run = tune.RunConfig(storage_path=storage, verbose=0, callbacks=[logger() for logger in loggers])
        config = tune.TuneConfig(num_samples=samples, reuse_actors=True)
        start = time.perf_counter()
        results = tune.Tuner(trainable, tune_config=config, run_config=run).fit()
        seconds = time.perf_counter() - start
        assert len(results) == samples and not results.errors
        return seconds, results[0].metrics["score"]

    tuner.init(address, log_to_driver=False, logging_level="error")
    search(once, 2)
    return {"rate": trials / search(once, trials)[0], "report": search(often, 1)[1]}


@contextmanager
def two_nodes():
    """The tests' cluster. A driver must be a process of its own, with the cluster's `env`."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "executors"))
    from loopback import Cluster

    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as home:
        # With this file and these variables, Ray stays on loopback.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        no_tensorboard = {"TUNEFORK_TENSORBOARD": "0", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
        cluster = Cluster({**os.environ, **loopback, **no_tensorboard, "HOME": home, "RAY_TMPDIR": home})
        try:
            cluster.add_node("head", num_cpus=1)
            cluster.add_node("second", num_cpus=1)
            yield cluster
        finally:
            cluster.close()


def in_new_driver(script: str, env: dict[str, str], *arguments: object) -> dict[str, float]:
    """Run `script --driver`, which must pass its `measure` to `answer`."""
    with tempfile.TemporaryDirectory() as storage:
        command = [sys.executable, script, "--driver", json.dumps([storage, *arguments])]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return json.loads(Path(storage, "measured.json").read_text())


def answer(measure, job: str) -> None:
    storage, *arguments = json.loads(job)
    Path(storage, "measured.json").write_text(json.dumps(measure(storage, *arguments)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--reports", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--driver", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.driver:
        return answer(measure, options.driver)
    runs = {side: [] for side in SIDES}
    with two_nodes() as cluster:
        for side in SIDES * options.runs:
            sizes = options.trials, options.reports
            runs[side].append(in_new_driver(__file__, cluster.env, side, cluster.address, *sizes))
    print(f"{'':20}{'tunefork':>10}{'Ray Tune':>10}{'ratio':>8}   each run")
    for label, key, unit in (("trials a second", "rate", 1), ("a report (µs)", "report", 1e6)):
        values = [[run[key] * unit for run in runs[side]] for side in SIDES]
        ours, theirs = map(statistics.median, values)
        each = " against ".join(" ".join(f"{value:.0f}" for value in side) for side in values)
        print(f"{label:20}{ours:10.1f}{theirs:10.1f}{ours / theirs:8.2f}   {each}")


if __name__ == "__main__":
    main()
