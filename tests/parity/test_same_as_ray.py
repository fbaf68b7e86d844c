"""One script of deterministic searches, run on real Ray Tune and, after the import swap, on tunefork."""

import json
from pathlib import Path

import pytest
from parity.swap import swapped

SOURCE = (Path(__file__).parent / "searches.py").read_text()
# Ray gives these to function trainables alone.
CHECKPOINT_COLUMNS = {"checkpoint_dir_name", "should_checkpoint"}


# One test, so that Ray starts once however the tests are shared out.
@pytest.mark.timeout(960)
def test_configs_stop_steps_best_trials_columns_and_callbacks_are_rays(run_script, ray_env, tmp_path):
    def facts(name, source, env=None):
        run_script(source, tmp_path / name, env=env, timeout=900)
        return json.loads((tmp_path / name / "facts.json").read_text())

    ours = facts("ours", swapped(SOURCE))
    # Ray runs its workers at a low priority, at which they starve beside other tests.
    rays = facts("rays", SOURCE, {**ray_env, "RAY_worker_niceness": "0"})

    assert rays["asha"] == [9, 9, 1, 9, 1, 9, 1, 1, 1]
    assert len({str(config) for name, config in rays["best by scope"].items() if "min" in name}) == 5
    for table, columns in ours["class columns"].items():
        if table != "params.json":
            ours["class columns"][table] = [name for name in columns if name not in CHECKPOINT_COLUMNS]
    assert ours.keys() == rays.keys()
    for name in rays:
        assert ours[name] == rays[name], name
