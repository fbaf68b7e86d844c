"""Ray Tune's own example scripts, taken from the installed wheel, with nothing changed but their imports."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from parity.swap import swapped

import tunefork

EXAMPLES = {
    "tune_basic_example": 10,
    "async_hyperband_example": 20,
    "custom_func_checkpointing": 5,
    "logging_example": 5,
    "pbt_function": 8,
    "pbt_example": 8,
    "pb2_example": 8,
    "custom_checkpointing_with_callback": 3,
    "hyperband_example": 20,
    "hyperband_function_example": 20,
    "optuna_example": 10,
    "optuna_define_by_run_example": 10,
    "optuna_multiobjective_example": 10,
}
IMPORTED = {"tune.examples.pbt_function": "pbt_function", "tune.utils.mock_trainable": "mock_trainable"}

# The examples stand in for training with sleeps of 0.1 s, up to 100 s of them in one script.
SHORTER_SLEEPS = """
import time
sleep = time.sleep
time.sleep = lambda seconds: sleep(0 if seconds == 0.1 else seconds)
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_passes_after_an_import_swap(name, run_script, tmp_path):
    wheel = Path(find_spec("ray").origin).parent

    def source(module):
        text = swapped((wheel / f"{module.replace('.', '/')}.py").read_text())
        for path, local in IMPORTED.items():
            text = text.replace(f"from tunefork.{path} import", f"from {local} import")
        return text

    for path, local in IMPORTED.items():
        (tmp_path / f"{local}.py").write_text(source(path))
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SHORTER_SLEEPS)
    (tmp_path / "site" / "ray.py").write_text("raise ImportError('the swap missed an import')")

    env = {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}
    done = run_script(source(f"tune.examples.{name}"), "--smoke-test", env=env)

    [folder] = (tmp_path / "tunefork_results").iterdir()
    experiment = tunefork.load(folder)
    assert [trial.status for trial in experiment.trials] == ["TERMINATED"] * EXAMPLES[name]
    objective = ("loss", "min") if "multiobjective" in name else ()
    best = tunefork.tune.ResultGrid(tunefork.tune.ExperimentAnalysis(folder)).get_best_result(*objective)
    assert str(best.config) in done.stdout
