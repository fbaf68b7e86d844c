"""Restoring and extending real runs, each time in a new process."""

import json
import shutil
import textwrap

import pytest

import tunefork
from tunefork import tune

PRELUDE = """
import json, os, signal, sys, time
from pathlib import Path
import tunefork
from tunefork import tune
from tunefork.tune.schedulers import ASHAScheduler
from tunefork.tune.search import Searcher

tunefork.init(num_cpus=2)
HOME, DRIVER = Path.cwd(), os.getpid()
AGAIN = tune.Tuner.can_restore("run")

def once(name):
    first = not (HOME / name).exists()
    (HOME / name).touch()
    return first

def kill_driver():
    os.kill(DRIVER, signal.SIGKILL)
    time.sleep(60)

def number():
    return int(tune.get_context().get_trial_id()[-5:])

def steps(count=4):
    checkpoint = tune.get_checkpoint()
    return range(int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 1, count + 1)

def report(step, **metrics):
    os.makedirs("saving", exist_ok=True)
    Path("saving", "step").write_text(str(step))
    checkpoint = None if step % 2 else tune.Checkpoint.from_directory("saving")
    tune.report({"again": AGAIN, **metrics}, checkpoint=checkpoint)

def tuner(train, space, name="run", stop=None, callbacks=None, **options):
    return tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig(**{"max_concurrent_trials": 1, "seed": 1, **options}),
        run_config=tune.RunConfig(name, HOME, verbose=0, stop=stop, callbacks=callbacks),
    )
"""
KILLED = -9


@pytest.fixture
def script(run_script):
    return lambda source, *args, **options: run_script(PRELUDE + textwrap.dedent(source), *args, **options)


def column(path, key):
    return [[row[key] for row in trial.rows()] for trial in tunefork.load(path).trials]


def story(path):
    return [(t.config, t.seed, t.status, t.stop_reason, len(t.rows())) for t in tunefork.load(path).trials]


def test_a_seeded_serial_asha_search_is_killed_moved_and_resumed_as_if_left_alone(script, tmp_path):
    source = """
        def train(config):
            for step in steps():
                report(step, score=config["x"] * step)
                if (number(), step) == (0, 3) and alone.exists() and once("killed"):
                    kill_driver()

        alone = HOME / "alone-is-done"
        if len(sys.argv) > 1:
            tune.Tuner.restore(sys.argv[1], train).fit()
            sys.exit()
        for name in ("alone", "run"):
            scheduler = ASHAScheduler(max_t=4, reduction_factor=2)
            space = {"x": tune.uniform(0, 1)}
            tuner(train, space, name, metric="score", mode="max", scheduler=scheduler, num_samples=8).fit()
            alone.touch()
    """
    assert script(source, check=False).returncode == KILLED
    assert [trial.status for trial in tunefork.load(tmp_path / "run").trials] == ["INTERRUPTED"]
    moved = shutil.copytree(tmp_path / "run", tmp_path / "else where" / "renamed")
    shutil.rmtree(tmp_path / "run")
    script(source, moved)
    assert story(moved) == story(tmp_path / "alone")
    assert any(trial.stopped_early for trial in tunefork.load(moved).trials)
    assert column(moved, "iterations_since_restore")[0] == [1, 2, 1, 2]
    assert tunefork.load(moved).trials[0].row_count() == 5
    assert not (tmp_path / "run").exists()
    assert str(tmp_path) not in (moved / "journal.jsonl").read_text()


def test_killed_before_the_first_report_leaves_one_header(script, tmp_path):
    source = """
        def train(config):
            if once("killed"):
                kill_driver()
            for step in steps():
                report(step)

        tune.run(train, name="run", storage_path=HOME, resume="AUTO")
    """
    assert script(source, check=False).returncode == KILLED
    script(source)
    [table] = tmp_path.glob("run/*/progress.csv")
    assert ["trial_id" in line for line in table.read_text().splitlines()] == [
        True,
        False,
        False,
        False,
        False,
    ]


def test_a_finished_search_is_extended_twice_as_if_it_had_been_that_long(script, tmp_path):
    done = script("""
        def train(config):
            return {"score": config["x"]}

        space = {"x": tune.uniform(0, 1), "g": tune.grid_search(["a", "b"])}
        tuner(train, space, "alone", num_samples=30).fit()
        sizes = [len(tuner(train, space, num_samples=2).fit())]
        for total in (5, None, 30, 3):
            sizes.append(len(tune.Tuner.restore("run", train, num_samples=total).fit()))
        print(sizes)
    """)
    assert json.loads(done.stdout) == [4, 10, 10, 60, 60]
    assert story(tmp_path / "run") == story(tmp_path / "alone")
    assert "num_samples=3 is a total, and the run already has 60 trials" in done.stderr


def test_tune_run_extends_a_search_and_a_spent_budget_can_be_raised(script):
    done = script("""
        def train(config):
            return {"score": 1}

        options = dict(name="run", storage_path=HOME, verbose=0, resume="AUTO")
        sizes = [len(tune.run(train, num_samples=total, **options).trials) for total in (2, 52)]
        sizes.append(len(tune.Tuner.restore("run", num_samples=54, time_budget_s=1e-6).fit()))
        sizes.append(len(tune.Tuner.restore("run", time_budget_s=3600).fit()))
        print(sizes)
    """)
    assert json.loads(done.stdout) == [2, 52, 52, 54]


def test_a_changed_search_is_refused_with_each_difference_and_nothing_is_written(script):
    done = script("""
        def train(config):
            return {"score": 1}

        space = {"net": {"lr": tune.uniform(0, 1)}, "depth": tune.choice([1, 2]), "old": 1}
        tuner(train, space).fit()
        before = Path("run/journal.jsonl").read_bytes()
        changed = {"net": {"lr": tune.uniform(0, 2)}, "depth": space["depth"], "new": 1}
        for attempt in (
            lambda: tune.Tuner.restore("run", train, param_space=changed).fit(),
            lambda: tune.run(train, config=space, name="run", storage_path=HOME, resume=True, seed=2),
            lambda: tuner(train, space).fit(),
        ):
            try:
                attempt()
            except tune.TuneError as error:
                print(error)
        assert Path("run/journal.jsonl").read_bytes() == before
        tune.Tuner.restore("run", train, param_space=dict(reversed(space.items()))).fit()
    """)
    assert "'net/lr' was float(lower=0" in done.stdout and "upper=2" in done.stdout
    assert "'new' is new" in done.stdout and "'old' has left" in done.stdout and "depth" not in done.stdout
    assert "seed was 1 and is now 2" in done.stdout and "already holds an experiment" in done.stdout


def test_the_options_for_unfinished_and_errored_trials(script, tmp_path):
    source = """
        import shutil

        def train(config):
            for step in steps():
                report(step)
                if step == 3 and not AGAIN:
                    kill_driver() if number() else 1 / 0

        if not AGAIN:
            tuner(train, {}, num_samples=2).fit()
        for name, options in {
            "default": {},
            "resume": dict(resume_errored=True),
            "restart": dict(restart_errored=True),
            "skip": dict(resume_unfinished=False),
        }.items():
            tune.Tuner.restore(shutil.copytree("run", name), train, **options).fit()
        for name in ("AUTO+ERRORED", "RESTART_ERRORED_ONLY"):
            tune.run(train, name=shutil.copytree("run", name), storage_path=HOME, resume=name, num_samples=2)
    """
    assert script(source, check=False).returncode == KILLED
    script(source)
    left, resumed, restarted = [False] * 3, [False, False, True, True], [True] * 4
    for name, expected in {
        "default": [left, resumed],
        "resume": [resumed, resumed],
        "restart": [restarted, resumed],
        "skip": [left, left],
        "AUTO+ERRORED": [resumed, resumed],
        "RESTART_ERRORED_ONLY": [restarted, left],
    }.items():
        assert column(tmp_path / name, "again") == expected, name
        statuses = [trial.status for trial in tunefork.load(tmp_path / name).trials]
        assert statuses == ["ERROR" if expected[0] == left else "TERMINATED", "TERMINATED"]


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_values_that_json_cannot_hold_reach_a_restored_trial_unchanged(script, tmp_path, method):
    source = """
        import enum

        class Colour(enum.Enum):
            RED = 1

        class Net:
            pass

        def train(config):
            assert config["shape"] == (2, (3,)) and config["weights"] == {1: 0.5} and config["net"] is Net
            assert config["colour"] is Colour.RED and config["path"] == Path("data")
            assert config["drawn"] == {Colour.RED} and config["nan"] != config["nan"]
            for step in steps(2):
                report(step, value=config["function"](10))
                if once("killed"):
                    kill_driver()

        space = {
            "shape": tune.choice([(2, (3,))]),
            "weights": {1: 0.5},
            "net": tune.choice([Net]),
            "colour": Colour.RED,
            "path": Path("data"),
            "nan": float("nan"),
            "drawn": tune.sample_from(lambda spec: {Colour.RED}),
            "function": tune.grid_search([lambda x: x + 1, lambda x: x * 2]),
        }
        results = (tune.Tuner.restore("run", train) if AGAIN else tuner(train, space)).fit()
        assert not results.errors and results[0].config["net"] is Net
    """
    assert script(source, check=False).returncode == KILLED
    script(source, env={"TUNEFORK_START_METHOD": method})
    assert column(tmp_path / "run", "value") == [[11, 11], [20, 20]]
    assert tunefork.load(tmp_path / "run").trials[0].config["net"] == "__main__.Net"


def test_a_users_searcher_stopper_and_callback_go_on_and_name_no_private_module(script, tmp_path):
    source = """
        from tunefork.tune import Stopper, get_context

        class Climber(Searcher):
            def __init__(self):
                super().__init__()
                self.heard, self.asked = [], 0

            def suggest(self, trial_id):
                self.asked += 1
                return {"asked": self.asked, "heard": list(self.heard)}

            def on_trial_complete(self, trial_id, result=None, error=False):
                self.heard.append(result["score"])

        class EveryThird(Stopper):
            seen = 0

            def __call__(self, trial_id, result):
                self.seen += 1
                return self.seen % 3 == 0

        class Counter(tune.Callback):
            ended = 0

            def on_trial_complete(self, **info):
                self.ended += 1
                print(self.ended)

            def get_state(self):
                return {"ended": self.ended}

            def set_state(self, state):
                self.ended = state["ended"]

        def train(config):
            for step in steps():
                report(step, score=config["asked"] * step)
                if get_context().get_trial_id().endswith("2") and once("killed"):
                    kill_driver()

        if AGAIN:
            tune.Tuner.restore("run", train).fit()
        else:
            tuner(train, {}, "run", EveryThird(), [Counter()], search_alg=Climber(), num_samples=4).fit()
    """
    assert script(source, check=False).returncode == KILLED
    for name in ("settings.pkl", "progress.pkl"):
        content = (tmp_path / "run" / name).read_bytes()
        assert b"Climber" in content and b"tunefork._" not in content and b"tunefork.tune._" not in content
    assert script(source).stdout.split() == ["3", "4"]
    assert [(config, rows) for config, *_, rows in story(tmp_path / "run")] == [
        ({"asked": asked, "heard": [3, 6, 9][: asked - 1]}, 3) for asked in (1, 2, 3, 4)
    ]


def test_code_from_another_python_is_refused_and_the_advice_works(script, tmp_path):
    from importlib.util import MAGIC_NUMBER

    source = """
        def train(config):
            return {"x": config["x"]}

        space = {"x": tune.sample_from(lambda spec: 7)}
        if not AGAIN:
            sys.exit(tuner(train, space).fit().num_errors)
        try:
            tune.Tuner.restore("run", train, num_samples=2).fit()
        except tune.TuneError as error:
            print(error)
        tune.Tuner.restore("run", train, param_space=space, num_samples=2).fit()
    """
    script(source)
    settings = tmp_path / "run" / "settings.pkl"
    settings.write_bytes(settings.read_bytes().replace(MAGIC_NUMBER, b"\0\0\r\n"))
    refusal = script(source).stdout
    assert "compiled by Python" in refusal and "param_space=" in refusal
    assert column(tmp_path / "run", "x") == [[7], [7]]


def test_there_is_nothing_to_restore_in_an_empty_or_missing_folder(tmp_path):
    for path in (tmp_path, tmp_path / "missing"):
        assert not tune.Tuner.can_restore(path)
        with pytest.raises(tune.TuneError, match=path.name):
            tune.Tuner.restore(path, lambda config: None)
    with pytest.raises(tune.TuneError, match=r"no tunefork run to resume.*AUTO"):
        tune.run(lambda config: None, name="missing", storage_path=tmp_path, resume=True)
    assert not list(tmp_path.iterdir())
