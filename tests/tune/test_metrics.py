"""Metrics are never lost in silence."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import tunefork
from tunefork import tune
from tunefork.tune import MetricError
from tunefork.tune.schedulers import ASHAScheduler

LOSS = {"metric": "loss", "mode": "min"}
SERIAL = {**LOSS, "max_concurrent_trials": 1}


def reporting(config):
    for metrics in config["rows"]:
        tune.report(metrics)


def trials(*rows):
    return {"rows": tune.grid_search(list(rows))}


def files_of(result):
    lines = Path(result.path, "result.json").read_text().splitlines()
    with open(Path(result.path, "progress.csv"), newline="") as file:
        return [json.loads(line) for line in lines], list(csv.DictReader(file))


def test_tensors_numpy_values_and_nested_dicts_are_accepted(run_script):
    done = run_script(
        """
        import numpy as np, torch
        from decimal import Decimal
        from tunefork import tune

        def train(config):
            loss = (torch.ones(3, requires_grad=True) * 0.25).sum()
            tune.report({"loss": loss, "one": torch.tensor([2.0], dtype=torch.bfloat16), "d": Decimal("0.5"),
                         "eval": {"n": np.int64(3), "f": np.float32(0.5), "v": np.arange(2), "ok": np.bool_(True)}})

        best = tune.run(train, metric="loss", mode="min", storage_path="out", verbose=0).best_result
        print([best[key] for key in ("loss", "one", "d", "eval")])
        """
    )
    assert done.stdout.strip() == "[0.75, 2.0, 0.5, {'n': 3, 'f': 0.5, 'v': [0, 1], 'ok': True}]"


def test_a_late_or_sparse_key_is_in_every_table_and_can_rank(fit):
    def train(config):
        import time

        for step in range(1, 13):
            # Long enough for the files to be written before the new column comes.
            time.sleep(0.7 if step == 11 else 0)
            tune.report(
                {
                    "a": step,
                    **({"even": step} if step % 2 == 0 else {}),
                    **({"late": config["x"]} if step == 11 else {}),
                }
            )

    results = fit(train, {"x": tune.grid_search([2, 1])}, metric="late", mode="min")
    assert results.get_best_result().config == {"x": 1}
    rows, table = files_of(results[0])
    assert [row.get("late") for row in rows] == [None] * 10 + [2, None]
    assert [row["late"] for row in table] == [""] * 10 + ["2", ""]
    assert [row["even"] for row in table[:4]] == ["", "2", "", "4"]
    assert results[0].metrics_dataframe["late"].count() == 1


def test_nan_and_the_infinities_survive_every_file(fit):
    [result] = fit(reporting, trials([{"x": math.nan}, {"x": math.inf}, {"x": -math.inf}, {"x": None}]))
    rows, table = files_of(result)
    assert [str(row["x"]) for row in rows] == ["nan", "inf", "-inf", "None"]
    assert [row["x"] for row in table] == ["nan", "inf", "-inf", ""]
    assert [str(row["x"]) for row in tunefork.load(result.path).trials[0].rows()] == [
        "nan",
        "inf",
        "-inf",
        "None",
    ]


def test_reported_text_cannot_become_a_formula(fit):
    [result] = fit(reporting, trials([{"note": "=1+1", "n": -1}]))
    rows, table = files_of(result)
    assert (rows[0]["note"], table[0]["note"], table[0]["n"]) == ("=1+1", "'=1+1", "-1")


@pytest.mark.parametrize("missing", [None, math.nan, -math.inf])
def test_a_missing_value_never_wins_and_fails_no_trial(fit, missing, capsys):
    results = fit(
        reporting, trials([{"loss": missing}], [{"loss": 7}], [{"loss": missing}]), verbose=1, **SERIAL
    )
    assert not results.errors
    assert results.get_best_result().metrics["loss"] == 7
    assert "loss = 7" in capsys.readouterr().out


def test_all_nan_is_said_in_those_words(fit, capsys):
    results = fit(reporting, trials([{"loss": math.nan}], [{"loss": math.nan}]), verbose=1, **LOSS)
    assert "NaN" in capsys.readouterr().out.partition("There is no best trial")[2]
    with pytest.raises(MetricError, match="NaN"):
        results.get_best_result()


@pytest.mark.parametrize(("value", "kind"), [("0.3", "text"), ([1, 2], "a list"), (np.arange(2), "a list")])
def test_an_objective_of_another_kind_is_refused_by_name(fit, value, kind):
    with pytest.raises(MetricError, match=f"'loss'.* as {kind}"):
        fit(reporting, trials([{"loss": value}]), **LOSS)


def test_a_wrong_kind_in_a_sound_search_fails_only_its_trial(fit):
    results = fit(reporting, trials([{"loss": 1}], [{"loss": "n/a"}, {"loss": 0}], [{"loss": 2}]), **SERIAL)
    assert [result.error is not None for result in results] == [False, True, False]
    assert "'loss'" in str(results[1].error)


def test_a_wrong_name_warns_at_the_first_report_and_stops_the_search(fit, tmp_path, capsys):
    rows = [{"val/loss": 1, "val/acc": 2}] * 2
    with pytest.raises(MetricError, match=r"only: val/acc, val/loss\.\nDid you mean 'val/loss'\?"):
        fit(reporting, {"rows": rows}, **{**SERIAL, "metric": "val_loss"}, num_samples=50, name="run")
    assert capsys.readouterr().err.count("Did you mean 'val/loss'?") == 1
    assert [trial.row_count() for trial in tunefork.load(tmp_path / "run").trials] == [2]
    events = [json.loads(line)["event"] for line in (tmp_path / "run/journal.jsonl").read_text().splitlines()]
    assert events[4:7] == ["result", "remark", "result"]


def test_a_wrong_name_stops_a_search_whose_trials_only_the_scheduler_ends(fit):
    def endless(config):
        while True:
            tune.report({"Loss": 1})

    with pytest.raises(MetricError, match="Did you mean 'Loss'"):
        fit(endless, scheduler=ASHAScheduler(max_t=3), num_samples=-1, **LOSS)


def test_a_nested_metric_asked_for_by_its_last_part_is_offered_in_full(fit):
    with pytest.raises(MetricError, match="Did you mean 'eval/loss' or 'train/loss'"):
        fit(reporting, trials([{"train": {"loss": 1}, "eval": {"loss": 2}}]), **LOSS)


def test_never_reporting_warns_at_the_first_trial_and_stops_at_the_third(fit, tmp_path, capsys):
    with pytest.raises(MetricError, match="3 trials ended and never reported"):
        fit(reporting, {"rows": []}, num_samples=50, name="run", **SERIAL)
    assert capsys.readouterr().err.count("never reported") == 1
    assert len(tunefork.load(tmp_path / "run").trials) == 3


def test_a_sound_search_is_never_stopped(fit):
    sparse = [{"train_loss": 1}, {"train_loss": 1}, {"loss": 3}]
    results = fit(reporting, trials([], [], sparse, [{"train_loss": 9}], [], [], [], [{"loss": 2}]), **SERIAL)
    assert results.num_terminated == 8
    assert results.get_best_result().metrics["loss"] == 2


def test_failed_trials_do_not_count_as_silent(fit):
    def train(config):
        return {"loss": 1 / config["x"]}

    results = fit(train, {"x": tune.grid_search([0, 0, 0, 0, 1])}, **SERIAL)
    assert (results.num_errors, results.get_best_result().config) == (4, {"x": 1})


def test_the_check_can_be_turned_off(fit, monkeypatch):
    assert len(fit(reporting, {"rows": [{"x": 1}]}, num_samples=4, check_metric=False, **SERIAL)) == 4
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    assert len(fit(reporting, {"rows": []}, num_samples=4, **SERIAL)) == 4


def test_a_stop_key_that_is_never_reported_is_warned_of(fit, capsys):
    fit(reporting, {"rows": [{"accuracy": 1}]}, stop={"acuracy": 0.9, "episodes": 5})
    warnings = capsys.readouterr().err
    assert "Did you mean 'accuracy'?" in warnings and "'episodes'" in warnings


def test_returned_and_yielded_metrics_count_and_so_does_zero(fit):
    def yielding(config):
        yield {"loss": 2}
        yield 1.5
        return {"loss": 0.0}

    assert fit(lambda config: 0.0, mode="min").get_best_result().metrics["_metric"] == 0.0
    rows, _ = files_of(fit(yielding)[0])
    assert [row.get("loss", row.get("_metric")) for row in rows] == [2, 1.5, 0.0]


def test_a_result_that_is_no_metric_fails_its_trial_with_the_fix(fit):
    [result] = fit(lambda config: "done")
    assert "{'loss': value}" in str(result.error)


def test_the_peak_and_the_end_are_told_apart_and_come_from_one_row(fit):
    def train(config):
        for value in config["curve"]:
            tune.report({"acc": value}, checkpoint=tune.Checkpoint.from_dict({"acc": value}))

    space = {"curve": tune.grid_search([[0.5, 0.9, 0.6], [0.5, 0.6, 0.7]])}
    experiment = fit(train, space, metric="acc", mode="max").experiment
    for scope, value, step in [("last", 0.7, 3), ("all", 0.9, 2)]:
        best = experiment.best(scope=scope)
        assert (best.value, best.step) == (value, step)
        assert tune.Checkpoint(best.checkpoint).to_dict() == {"acc": value}
    assert "last finite value" in str(experiment.best())


def test_repeats_have_distinct_seeds_and_are_ranked_by_their_mean(fit):
    def train(config):
        index = int(tune.get_trial_id()[-5:])
        # The worst config has the one best run.
        return {"loss": [5, 5, 5, -1, 2, 2, 2, 2, 3, 3, 3, 3][index], "seed": tune.get_context().get_seed()}

    results = fit(train, {"x": tune.uniform(0, 1)}, num_samples=3, repeats=4, seed=1, **LOSS)
    configs = [result.config["x"] for result in results]
    assert configs == [x for x in dict.fromkeys(configs) for _ in range(4)] and len(configs) == 12
    assert len({result.metrics["seed"] for result in results}) == 12
    assert results.get_best_result().config["x"] == configs[4]


def test_the_winner_can_be_rerun_by_hand_from_its_recorded_seed(fit):
    def train(config):
        import os
        import random

        return {"loss": random.random() + np.random.rand(), "threads": int(os.environ["OMP_NUM_THREADS"])}

    import random

    results = fit(train, num_samples=3, **LOSS)
    experiment = tunefork.load(results.experiment_path)
    winner = experiment.trial(experiment.best().trial_id)
    assert len({result.metrics["loss"] for result in results}) == 3
    by_hand = random.Random(winner.seed).random() + np.random.RandomState(winner.seed).rand()
    assert (by_hand, winner.threads) == (experiment.best().value, winner.rows()[0]["threads"])
