"""What the Tune callbacks report, and what they refuse."""

import pytest
import torch

from tunefork._errors import OptionError
from tunefork._values import BOOKKEEPING
from tunefork.lightning import TuneReportCallback, TuneReportCheckpointCallback


@pytest.fixture(scope="module")
def run(search):
    return search("reports.py")


def reported(trial):
    assert not trial.error
    hidden = BOOKKEEPING | {"config", "lr", "lr_1"}
    return [{key: value for key, value in row.items() if key not in hidden} for row in trial.rows]


def checkpoint_files(trial):
    files = (path for path in trial.folder.glob("checkpoint_*/**/*") if path.is_file())
    return sorted(path.relative_to(trial.folder).as_posix().partition("/")[2] for path in files)


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        ("name", [{"val/loss": 0}, {"val/loss": 1}]),
        ("list", [{"val/loss": 0, "late": 10}, {"val/loss": 1, "late": 11}]),
        ("mapping", [{"loss": 0}, {"loss": 1}]),
        ("old_order", [{"val/loss": 0}, {"val/loss": 1}]),
        ("batches", [{"train/step": step} for step in range(4)]),
        ("two_hooks", [{"val/loss": 0}, {"val/loss": 1}, {"val/loss": 1}]),
        ("test", [{"test/loss": 7}]),
        ("validate", [{"val/loss": 0}]),
        ("rare_validation", [{"val/loss": 2}, {"val/loss": 5}]),
        ("unguarded", [{"late": 10}, {"late": 11}]),
        ("spawn", [{"rank": 0, "step": 0}, {"rank": 0, "step": 1}]),
        ("torchrun", [{"rank": 0, "step": 0}, {"rank": 0, "step": 1}]),
    ],
)
def test_rows(run, case, rows):
    assert reported(run.trials[case]) == rows


def test_everything_is_reported_by_default_with_each_groups_rate(run):
    trial = run.trials["everything"]
    assert set(reported(trial)[0]) == {
        "val/loss",
        "late",
        "train/step",
        "train/step_step",
        "train/step_epoch",
    }
    assert [(row["lr"], row["lr_1"]) for row in trial.rows] == [(0.1, 0.5)] * 2


def test_checkpoints_have_the_given_name(run):
    assert checkpoint_files(run.trials["mapping"]) == ["sub/model.ckpt"] * 2
    assert checkpoint_files(run.trials["old_order"]) == ["old.ckpt"] * 2
    assert checkpoint_files(run.trials["no_saving"]) == checkpoint_files(run.trials["name"]) == []


def test_typo_in_the_mapping_fails_before_the_first_row(run):
    trial = run.trials["typo"]
    assert "TuneReportCallback reports 'val_loss'" in trial.error and '"loss": "val/loss"' in trial.error
    assert trial.rows == []


def test_missing_name_that_is_like_no_other_only_warns(run):
    assert len(reported(run.trials["rare_metric"])) == 2
    assert "TuneReportCallback reports 'bleu', which is not logged" in " ".join(run.output.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on": "on_validation_end"}, "Did you mean 'validation_end'"),
        ({"on": "sanity_check_end"}, "not a Lightning hook that can report"),
        ({"on": []}, "nothing would be reported"),
        ({"metrics": 3}, "metrics must be"),
        ({"metrics": {"loss": None}}, "metrics must be"),
        ({"filename": "../model.ckpt"}, "inside the checkpoint's folder"),
        ({"filename": ""}, "inside the checkpoint's folder"),
    ],
)
def test_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(OptionError, match=message):
        TuneReportCheckpointCallback(**arguments)


def test_outside_a_trial_the_callback_lets_training_run_and_still_guards(tmp_path):
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    def fit(callback):
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            max_epochs=1, limit_train_batches=2, callbacks=[callback], accelerator="cpu", **options
        )
        trainer.fit(BoringModel())
        return trainer

    assert fit(TuneReportCheckpointCallback()).global_step == 2
    with pytest.raises(RuntimeError, match="reports 'loss', which is not logged"):
        fit(TuneReportCallback("loss"))


@pytest.mark.parametrize(
    ("package", "message"),
    [
        (
            "__version__ = '1.9.5'\nclass Callback: pass",
            "Lightning 2.2 or later, but this is pytorch_lightning 1.9.5",
        ),
        ("raise ModuleNotFoundError(name='pytorch_lightning')", "pip install lightning"),
    ],
)
def test_old_or_missing_lightning_gets_a_clear_message(run_script, tmp_path, package, message):
    (tmp_path / "lightning.py").write_text("raise ModuleNotFoundError(name='lightning')")
    (tmp_path / "pytorch_lightning.py").write_text(package)
    done = run_script("import tunefork.lightning", check=False)
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_gpu_reports_and_saves(search):
    trial = search("reports.py", "gpu").trials["gpu"]
    assert reported(trial) == [{"loss": 0}, {"loss": 1}]
    assert checkpoint_files(trial) == ["sub/model.ckpt"] * 2
