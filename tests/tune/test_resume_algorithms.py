"""Every built-in algorithm comes back from the folder alone, and goes on as if nothing had happened."""

import shutil

import pytest

from tunefork import tune
from tunefork._executors.simulated import SimulatedExecutor, Step
from tunefork._runner.runtime import Runtime
from tunefork.tune import schedulers, search, stopper
from tunefork.tune.schedulers.pb2 import PB2

STEP = "training_iteration"


def optuna_search():
    pytest.importorskip("optuna")
    from tunefork.tune.search.optuna import OptunaSearch

    return OptunaSearch(seed=1)


SEARCHES = {
    "hyperband": lambda: {"scheduler": schedulers.HyperBandScheduler(max_t=6)},
    "median": lambda: {"scheduler": schedulers.MedianStoppingRule(STEP, grace_period=2)},
    "auto": lambda: {"scheduler": schedulers.AutoScheduler(6), "search_alg": search.AutoSearch()},
    "pb2": lambda: {
        "scheduler": PB2(STEP, perturbation_interval=2, hyperparam_bounds={"x": [0.0, 1.0]}),
        "num_samples": 4,
    },
    "optuna": lambda: {"search_alg": optuna_search()},
    "repeater": lambda: {"search_alg": search.Repeater(search.ConcurrencyLimiter(search.AutoSearch(), 1), 3)},
    "stoppers": lambda: {
        "stop": stopper.CombinedStopper(
            stopper.TrialPlateauStopper("loss", std=0.05, num_results=2, grace_period=2),
            stopper.ExperimentPlateauStopper("loss", std=0.05, top=3, patience=9),
        )
    },
}


def program(config, weights):
    for step in range((weights or 0) + 1, 7):
        yield Step({"loss": (config["x"] - 0.3) ** 2 + config["x"] / step}, weights=step)


def story(results):
    return [
        (trial.config, trial.status, trial.stop_reason, [row["loss"] for row in trial.rows()])
        for trial in results.experiment.trials
    ]


@pytest.mark.parametrize("name", SEARCHES)
def test_a_restored_search_ends_as_if_left_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "executor", lambda *_: SimulatedExecutor(program))
    options = {"num_samples": 14, **SEARCHES[name]()}
    run = tune.RunConfig("alone", tmp_path, verbose=0, stop=options.pop("stop", None))
    alone = tune.Tuner(
        lambda config: None,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig("min", "loss", seed=1, **options),
        run_config=run,
    ).fit()
    journal = (tmp_path / "alone" / "journal.jsonl").read_bytes()
    for share in (0.2, 0.55, 0.85):
        path = shutil.copytree(tmp_path / "alone", tmp_path / str(share))
        (path / "journal.jsonl").write_bytes(journal[: int(share * len(journal))])
        assert story(tune.Tuner.restore(path).fit()) == story(alone), share
