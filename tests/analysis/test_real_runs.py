"""The readings on runs that the tuner really makes."""

import json
import subprocess
import sys
import textwrap
import time

import pytest

from tunefork._analysis.experiment import load
from tunefork.tune.analysis import ExperimentAnalysis
from tunefork.tune.result_grid import ResultGrid

LIVE = """
    import os, sys, time
    from tunefork import tune

    def train(config):
        step = 0
        while not os.path.exists(config["stop"]):
            step += 1
            tune.report({"loss": config["a"] / step, "padding": str(step) * 2000})
            with open(f"{config['stop']}-{config['a']}", "ab") as acknowledged:
                acknowledged.write(b".")
            time.sleep(0.01)

    tune.Tuner(
        tune.with_resources(train, {"cpu": 0.5}),
        param_space={"a": tune.grid_search([1, 2]), "stop": os.path.abspath("stop")},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(storage_path=os.getcwd(), name="run", verbose=0),
    ).fit()
"""


def test_a_live_run_is_read_with_no_torn_or_missing_row(tmp_path):
    def acknowledged(a):
        path = tmp_path / f"stop-{a}"
        return path.stat().st_size if path.exists() else 0

    (tmp_path / "live.py").write_text(textwrap.dedent(LIVE))
    watcher = None
    with subprocess.Popen([sys.executable, "live.py"], cwd=tmp_path) as driver:
        try:
            counts = []
            while len({seen[1] for _, seen in counts}) < 25 or time.monotonic() < counts[0][0] + 1.5:
                assert driver.poll() is None
                time.sleep(0.02)
                if not (acknowledged(1) and acknowledged(2)):
                    continue
                counts.append((time.monotonic(), {a: acknowledged(a) for a in (1, 2)}))
                due = [seen for at, seen in counts if at < counts[-1][0] - 1]
                run = load(tmp_path / "run")
                for trial in run.trials:
                    a, rows = trial.config["a"], trial.rows()
                    assert [(row["training_iteration"], row["loss"], row["padding"]) for row in rows] == [
                        (step, a / step, str(step) * 2000) for step in range(1, len(rows) + 1)
                    ]
                    assert len(rows) >= (due[-1][a] if due else 0)
                assert (run.problems, run.record.running) == ([], True)
            command = [sys.executable, "-m", "tunefork", "status", "run", "--watch", "--json"]
            watcher = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            assert json.loads(watcher.stdout.readline())["running"] is True
        finally:
            (tmp_path / "stop").touch()
    last = json.loads(watcher.communicate(timeout=60)[0].splitlines()[-1])
    assert [(trial["status"], trial["rows"]) for trial in last["trials"]] == [
        ("TERMINATED", acknowledged(a)) for a in (1, 2)
    ]


def test_three_configs_with_four_repeats_are_ranked_by_their_mean(run_script, tmp_path):
    source = """
        import os, random
        from tunefork import tune

        def train(config):
            noise = random.Random(tune.get_context().get_seed())
            for step in range(1, 4):
                tune.report({"loss": config["x"] / step + noise.gauss(0, 0.3)})

        results = tune.Tuner(
            train,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=3, repeats=4, seed=1),
            run_config=tune.RunConfig(storage_path=os.getcwd(), name="run", verbose=0),
        ).fit()
        print(results.get_best_result().config["x"])
    """
    chosen = float(run_script(source).stdout.splitlines()[-1])
    run = load(tmp_path / "run")
    table = ResultGrid(ExperimentAnalysis(tmp_path / "run")).get_dataframe()
    means = table.groupby("config/x")["loss"].mean()
    assert len({trial.seed for trial in run.trials}) == len(table) == 12
    assert chosen == run.best().config["x"] == means.idxmin()
    assert run.best().repeats.places[0].summary.mean == pytest.approx(means.min())
    assert run.best().seed is not None
    assert run.best().threads >= 1
    assert run.mean_curves()["loss_n"].tolist() == [4] * 9


def test_a_finished_run_keeps_late_keys_checkpoints_and_errors(run_script, tmp_path):
    source = """
        import os, pathlib, tempfile
        from tunefork import tune

        def train(config):
            for step, acc in enumerate(config["curve"], 1):
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, "acc").write_text(str(acc))
                    late = {"val": {"f1": acc}} if step == 2 else {}
                    saved = tune.Checkpoint.from_directory(folder)
                    tune.report({"acc": float(acc), **late}, checkpoint=saved)

        curves = [("nan",), (0.5, 0.9, 0.6), (0.1, 0.2, 0.7), ("oops",)]
        tune.Tuner(
            train,
            param_space={"curve": tune.grid_search(curves), "kind": dict},
            tune_config=tune.TuneConfig(metric="acc", mode="max"),
            run_config=tune.RunConfig(storage_path=os.getcwd(), name="run", verbose=0),
        ).fit()
    """
    run_script(source)
    grid = ResultGrid(ExperimentAnalysis(tmp_path / "run"))
    for scope, value in (("last", 0.7), ("all", 0.9)):
        best = grid.experiment.best(scope=scope)
        assert best.value == float((tmp_path / best.checkpoint / "acc").read_text()) == value
    assert grid.get_best_result("val/f1").metrics["val"] == {"f1": 0.9}
    assert isinstance(grid.errors[0], ValueError)
    assert [finding.kind for finding in grid.experiment.diagnose()][:2] == ["failed", "diverged"]
    assert grid.experiment.schedule().exact
