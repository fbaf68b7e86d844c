"""Deterministic searches, written for Ray Tune. Usage: searches.py FOLDER; what they did goes to FOLDER/facts.json."""

import csv
import json
import sys
from pathlib import Path

import ray
from ray import tune
from ray.tune import stopper
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater
from ray.tune.search.optuna import OptunaSearch

FOLDER = Path(sys.argv[1])
LOSSES = {"loss": tune.grid_search([5, 3, 8, 1, 9, 2, 7, 4, 6])}
CURVES = {
    "curve": tune.grid_search(
        [
            [9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 1],
            [0, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9],
            [20, 20, 20, 20, 20, 20, 20, 2, 2, 2, 2, 2],
            [30, 30, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3],
            [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4],
            [12, 11, 10, 9, 8, 7, 7, 7, 7, 7, 7, 7],
        ]
    )
}


def once(config):
    tune.report({"loss": config.get("x", 0) ** 2})


def constant(config):
    for _ in range(9):
        tune.report({"loss": config["loss"]})


def along(config):
    for loss in config["curve"]:
        tune.report({"loss": loss, "nested": {"gain": -loss}})


class Follower(tune.Trainable):
    def step(self):
        return {"loss": self.config["curve"][self.iteration], "timesteps_this_iter": 10}

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


class Listener(tune.Callback):
    def __init__(self):
        self.heard = []

    def on_trial_start(self, iteration, trials, trial, **info):
        self.heard.append(["start", str(trial), trial.evaluated_params])

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.heard.append(["result", result["training_iteration"], result["config"]])

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        self.heard.append(["checkpoint", Path(checkpoint.path).name])

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.heard.append(["complete", trial.last_result["training_iteration"]])


def search(name, trainable, space, run=None, **options):
    settings = tune.TuneConfig(
        metric="loss", mode="min", max_concurrent_trials=1, reuse_actors=True, **options
    )
    where = tune.RunConfig(name=name, storage_path=str(FOLDER), verbose=0, **(run or {}))
    grid = tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=where).fit()
    assert not grid.errors, grid.errors
    return grid


def configs(*args, **options):
    return [result.config for result in search(*args, **options)]


def steps(*args, **options):
    return [result.metrics["training_iteration"] for result in search(*args, **options)]


def columns(grid):
    folder = Path(grid[0].path)
    with open(folder / "progress.csv") as file:
        header = next(csv.reader(file))
    return {
        "progress.csv": sorted(header),
        "result.json": sorted(json.loads((folder / "result.json").read_text().splitlines()[0])),
        "params.json": json.loads((folder / "params.json").read_text()),
        "metrics": sorted(grid[0].metrics),
        "get_dataframe": sorted(grid.get_dataframe().columns),
        "metrics_dataframe": sorted(grid[0].metrics_dataframe.columns),
    }


def config_facts():
    g = tune.grid_search
    nested = {
        "z": {"b": g([1, 2]), "a": [0, g([3, 4])]},
        "m": g([{"k": g([5, 6])}, {"k": 7}]),
        "fixed": (1, 2),
    }
    nested["derived"] = tune.sample_from(lambda config: config["z"]["b"] * 10)
    points = BasicVariantGenerator(points_to_evaluate=[{"a": 7, "b": 8}, {"a": 9}], max_concurrent=1)
    ranges = {"x": tune.uniform(-5, 5), "rate": tune.loguniform(1e-4, 1), "n": tune.randint(1, 9)}
    ranges["kind"] = tune.choice(["p", "q"])
    tpe = OptunaSearch(seed=3, points_to_evaluate=[{"x": 1.0, "rate": 0.1, "n": 2, "kind": "q"}])
    repeater = Repeater(OptunaSearch(seed=3), repeat=2)
    return {
        "grids": configs("grids", once, nested, num_samples=2),
        "points": configs("points", once, {"a": g([1, 2]), "b": g([3, 4])}, search_alg=points, num_samples=3),
        "seeded optuna": configs("tpe", once, ranges, search_alg=ConcurrencyLimiter(tpe, 1), num_samples=14),
        "repeater": configs("repeater", once, {"x": tune.uniform(0, 1)}, search_alg=repeater, num_samples=4),
    }


def step_facts():
    median = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2)
    rules = {
        "function": lambda trial_id, result: result["loss"] < 5,
        "plateau": stopper.TrialPlateauStopper("loss", metric_threshold=8, mode="min"),
        "combined": stopper.CombinedStopper(
            stopper.MaximumIterationStopper(8),
            stopper.TrialPlateauStopper("loss", num_results=3, grace_period=5),
        ),
    }
    # Ray takes seconds to start a search, so these share one.
    each_rule = {"stop": lambda trial_id, result: rules[result["config"]["rule"]](trial_id, result)}
    limits = {"stop": {"loss": 25, "nested/gain": -3, "training_iteration": 10}}
    plateau = {"stop": stopper.ExperimentPlateauStopper("loss", top=4, patience=3)}
    shuffled = {"curve": tune.grid_search([CURVES["curve"]["grid_search"][i] for i in (0, 4, 2, 5, 1, 3)])}
    return {
        "asha": steps("asha", constant, LOSSES, scheduler=ASHAScheduler(max_t=9, reduction_factor=3)),
        "median": steps("median", Follower, shuffled, {"stop": {"training_iteration": 12}}, scheduler=median),
        "stop dict": steps("limits", along, CURVES, limits),
        "stoppers": steps("rules", along, {**CURVES, "rule": tune.grid_search(list(rules))}, each_rule),
        "experiment plateau": steps("plateau", along, CURVES, plateau),
    }


def result_facts():
    grid = search("scopes", along, CURVES)
    scopes = ("last", "all", "avg", "last-5-avg", "last-10-avg")
    listener = Listener()
    saving = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True)
    run = {"stop": {"training_iteration": 5}, "checkpoint_config": saving, "callbacks": [listener]}
    named = search(
        "saving",
        Follower,
        {"loss": tune.grid_search([1]), "curve": [5, 4, 3, 2, 1]},
        run,
        trial_name_creator=lambda trial: f"{trial.trainable_name}-{trial.config['loss']}",
        trial_dirname_creator=lambda trial: f"folder-{trial.config['loss']}",
    )
    return {
        "best by scope": {
            f"{mode} {scope}": grid.get_best_result("loss", mode, scope).config
            for mode in ("min", "max")
            for scope in scopes
        },
        "function columns": columns(grid),
        "class columns": columns(named),
        "callback": listener.heard,
        "checkpoints": sorted(
            str(path.relative_to(FOLDER)) for path in FOLDER.glob("saving/*/checkpoint_*") if path.is_dir()
        ),
    }


ray.init(address="local", num_cpus=1, include_dashboard=False)
(FOLDER / "facts.json").write_text(json.dumps({**config_facts(), **step_facts(), **result_facts()}))
ray.shutdown()
