"""What a stranger gets: the default install, outside the checkout, on the oldest and the newest Python here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
HEAVY = ("numpy", "pandas", "plotly", "torch", "ray", "lightning", "optuna", "rich")
SEARCH = """
import tunefork
from tunefork import tune
from tunefork.tune.schedulers import PopulationBasedTraining

def train(config):
    saved = tune.get_checkpoint()
    total = saved.to_dict()["total"] if saved else 0
    while True:
        total += config["x"]
        tune.report({"total": total}, checkpoint=tune.Checkpoint.from_dict({"total": total}))

pbt = PopulationBasedTraining("training_iteration", perturbation_interval=2, hyperparam_mutations={"x": [1, 2, 3]})
options = dict(metric="total", mode="max", stop={"training_iteration": 4}, storage_path=".")
print(len(tune.run(train, name="run", scheduler=pbt, num_samples=3, **options).dataframe()), "trials")

for needs_extra in (
    "from tunefork.lightning import MonitorGuard",
    "from tunefork.tune.search.optuna import OptunaSearch; OptunaSearch()",
    "tunefork.init(address='auto')",
):
    try:
        exec(needs_extra)
    except ImportError as error:
        print(error)
"""


def pythons():
    """Interpreters from 3.10 on, by minor version. TUNEFORK_TEST_PYTHON names one more."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions").glob("3.*/bin/python")
    found = {}
    for path in [sys.executable, *pyenv, *filter(None, [os.environ.get("TUNEFORK_TEST_PYTHON")])]:
        version = subprocess.run([path, "-V"], capture_output=True, text=True).stdout
        if match := re.match(r"Python 3\.(\d\d)", version):
            found[int(match[1])] = path
    return found


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("which", "source"), [(min, "wheel"), (max, "git")], ids=["oldest-wheel", "newest-git"]
)
def test_the_default_install_runs_a_search_and_every_command(tmp_path, which, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    found = pythons()
    run(found[which(found)], "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/tunefork"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package, cwd=tmp_path)
    installed = {
        path.name.partition("-")[0] for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")
    }
    assert "tunefork" in installed and not installed & {"torch", "ray", "scipy", "lightning", "optuna"}

    (tmp_path / "search.py").write_text(SEARCH)
    out = run(python, "search.py", cwd=tmp_path)
    assert "3 trials" in out
    assert re.findall(r"Run: pip install (\w+)", out) == ["lightning", "optuna", "ray"]
    assert len(json.loads(run(command, "status", "run", "--json", cwd=tmp_path))["trials"]) == 3
    assert json.loads(run(command, "best", "run", "--json", cwd=tmp_path))["value"] >= 4
    assert "total_mean" in run(command, "mean", "run", cwd=tmp_path)
    assert json.loads(run(command, "schedule", "run", "--json", cwd=tmp_path))["exact"]
    run(command, "doctor", "run", cwd=tmp_path)
    run(command, "check", "search.py", cwd=tmp_path)
    run(command, "report", "run", "--out", "report.html", cwd=tmp_path)
    assert (tmp_path / "report.html").stat().st_size > 100_000


@pytest.mark.parametrize(
    "statement",
    [
        "from tunefork import tune",
        "from tunefork._cli import main; main(['--help'], standalone_mode=False)",
        "from tunefork import tune; tune.run(lambda c: 1, mode='min', storage_path='.').best_config",
    ],
)
def test_starting_imports_nothing_heavy(run_script, statement):
    out = run_script(
        f"import sys\n{statement}\nprint([name for name in {HEAVY} if name in sys.modules])"
    ).stdout
    assert out.splitlines()[-1] == "[]"
