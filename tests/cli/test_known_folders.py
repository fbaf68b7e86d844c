"""The commands on real Ray Tune folders whose answers are known."""

import csv
import io
import json

import pytest

from tunefork._values import flatten


@pytest.mark.parametrize("name", ["repeats-1.9.2", "repeats-2.6.3", "repeats-2.61", "interrupted-2.61"])
def test_mean_gives_the_truth(command, shared, name):
    folder = shared / "ray-runs" / name
    cells = {}
    for row in csv.DictReader(io.StringIO(command("mean", folder / "experiment").stdout)):
        for metric in (key[:-2] for key in row if key.endswith("_n") and row[key] != "0"):
            key = (float(row["config/lr"]), row["config/model/act"], int(row["training_iteration"]), metric)
            cells[key] = [float(row[f"{metric}_{part}"] or 0) for part in ("n", "mean", "std")]
    truth = {
        (c["config"]["lr"], flatten(c["config"])["model/act"], c["step"], c["metric"]): pytest.approx(
            [c["n"], c["mean"], c["std"] or 0]
        )
        for c in json.loads((folder / "truth.json").read_text())
        if c["n"]
    }
    assert cells == truth


def test_wild_folders_give_their_expected_values(command, shared):
    files = sorted((shared / "wild").glob("*/expected.json"))
    assert files
    for file in files:
        expected, folder = json.loads(file.read_text()), file.with_name("experiment")
        rule = ("--metric", expected["metric"], "--mode", expected["mode"])
        trials = json.loads(command("status", folder, "--json").stdout)["trials"]
        best = json.loads(command("best", folder, *rule, "--json").stdout)
        assert (len(trials), sum(trial["rows"] for trial in trials)) == (
            expected["trials"],
            expected["rows"],
        ), file
        assert best["value"] == pytest.approx(expected["best_value"]), file
        assert best["trial_id"] == expected["best_trial_id"], file
        assert len(command("mean", folder, *rule[:2]).stdout.splitlines()) > 1
        schedule = json.loads(command("schedule", folder, *rule, "--json").stdout)
        assert schedule["segments"] or schedule["notes"], file


def test_doctor_explains_a_multi_process_run_without_results(command, shared):
    done = command("doctor", shared / "ray-runs" / "noresults-2.61" / "experiment", code=1)
    assert "never reported" in done.stdout
    assert "ddp_spawn" in done.stdout


def by_config(segments):
    merged = []
    for segment in segments:
        if merged and merged[-1]["config"] == segment["config"]:
            merged[-1]["last_step"] = segment["last_step"]
        else:
            merged.append({key: segment[key] for key in ("first_step", "last_step", "config")})
    return merged


def test_a_policy_file_gives_its_living_ancestry(command, shared):
    folder = shared / "ray-runs" / "forum-policy"
    schedule = json.loads(command("schedule", next(folder.glob("pbt_policy*")), "--json").stdout)
    assert by_config(schedule["segments"]) == json.loads((folder / "truth.json").read_text())
    assert schedule["exact"] is False


@pytest.mark.parametrize("name", ["pbt-2.61-async-s0", "pbt-2.6.3-sparse-s0"])
def test_schedule_gives_the_truth_of_a_ray_population(command, shared, name):
    folder = shared / "ray-runs" / name
    for trial_id, truth in json.loads((folder / "truth.json").read_text()).items():
        done = command("schedule", folder / "experiment", "--trial", trial_id, "--json")
        segments = json.loads(done.stdout)["segments"]
        for segment in segments:
            segment["config"] = {key: segment["config"][key] for key in truth[0]["config"]}
        assert by_config(segments) == truth
