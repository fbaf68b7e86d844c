"""MonitorGuard with no tuner, on real Trainers of both Lightning packages."""

import copy
import importlib
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

from tunefork.lightning import MonitorError, MonitorGuard, MonitorWarning


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


def plateau(monitor, lr=0.1, config=None, **settings):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=lr)
        scheduler = ReduceLROnPlateau(optimizer, **{"patience": 1, **settings})
        return [optimizer], [{"scheduler": scheduler, "monitor": monitor, **(config or {})}]

    return configure_optimizers


@pytest.fixture
def fit(pl, tmp_path):
    """Fit a model that logs a flat `val/loss`, with `hooks` as further methods. Say what the guard did."""

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("val/loss", 1.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(*callbacks, hooks=None, val=1, guard=None, ckpt_path=None, raises=MonitorError, **options):
        data = DataLoader(torch.ones(4, 1), batch_size=2)
        trainer = pl.Trainer(
            callbacks=[*callbacks, guard or MonitorGuard()],
            default_root_dir=tmp_path,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in callbacks),
            **{"max_epochs": 6, **options},
        )
        model, error = type("Model", (Model,), hooks or {})(), ""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                trainer.fit(model, data, [data] * val or None, ckpt_path=ckpt_path)
            except raises as raised:
                error = str(raised)
        said = [str(each.message) for each in caught if each.category is MonitorWarning]
        return SimpleNamespace(trainer=trainer, error=error, warnings=said, steps=trainer.global_step)

    return run


def wrong_monitor(pl, who, name="val_loss"):
    if who == "ReduceLROnPlateau":
        return (), {"configure_optimizers": plateau(name)}
    return (getattr(pl.callbacks, who)(monitor=name),), {}


def assert_silent(run, epochs=6):
    assert (run.error, run.warnings, run.steps) == ("", [], 2 * epochs)


def assert_one_warning(run, *parts):
    assert not run.error
    assert len(run.warnings) == 1, run.warnings
    assert all(part in run.warnings[0] for part in parts), run.warnings


@pytest.mark.parametrize("who", ["ReduceLROnPlateau", "ModelCheckpoint", "EarlyStopping"])
def test_wrong_name_warns_at_the_sanity_check_and_fails_at_first_use(pl, fit, who):
    callbacks, hooks = wrong_monitor(pl, who)
    run = fit(*callbacks, hooks=hooks)
    (warning,) = run.warnings
    assert "sanity check" in warning and "Did you mean 'val/loss'?" in warning
    assert f"{who} monitors 'val_loss'" in run.error
    assert "Logged names: val/loss." in run.error
    assert "Did you mean 'val/loss'?" in run.error and '"val/loss"' in run.error
    assert run.steps == 2


def test_name_like_no_other_fails_without_a_guess(fit):
    run = fit(hooks={"configure_optimizers": plateau("bleu")})
    assert run.warnings == []
    assert 'self.log("bleu", value)' in run.error and "Did you mean" not in run.error


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize("config", [{"strict": False}, {"frequency": 50}])
def test_wrong_name_that_lightning_lets_pass_fails_in_the_first_epoch(fit, config, sanity_steps):
    hooks = {"configure_optimizers": plateau("val_loss", config=config)}
    run = fit(hooks=hooks, num_sanity_val_steps=sanity_steps)
    assert "Did you mean 'val/loss'?" in run.error
    assert run.steps == 2


def test_wrong_name_in_lax_early_stopping_fails(pl, fit):
    run = fit(pl.callbacks.EarlyStopping("val_loss", strict=False))
    assert "EarlyStopping monitors 'val_loss'" in run.error
    assert run.steps == 2


def test_wrong_name_with_rare_validation_fails_after_the_first_one(pl, fit):
    run = fit(pl.callbacks.EarlyStopping("val_loss", strict=False), check_val_every_n_epoch=3)
    assert "Did you mean 'val/loss'?" in run.error
    assert run.steps == 6


def test_lenient_guard_only_warns_of_a_lax_monitor(pl, fit):
    run = fit(pl.callbacks.EarlyStopping("bleu", strict=False), guard=MonitorGuard(lenient=True))
    assert_one_warning(run, "'bleu'", "can't stop early")
    assert run.steps == 12


def test_wrong_name_in_a_filename_warns(pl, fit):
    run = fit(pl.callbacks.ModelCheckpoint(filename="{epoch}-{step}-{val_loss:.2f}"))
    assert not run.error and run.steps == 12
    assert "Write {val/loss} in its filename" in run.warnings[-1] and "will show 0" in run.warnings[-1]


@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 100}])
def test_checkpoint_monitor_with_no_validation_loop_fails(pl, fit, when):
    run = fit(pl.callbacks.ModelCheckpoint(monitor="val/loss", **when), val=0)
    assert "No validation runs" in run.error
    assert run.steps == 2


def test_name_split_by_dataloader_is_explained(pl, fit):
    run = fit(pl.callbacks.EarlyStopping("val/loss", strict=False), val=2)
    assert "Did you mean 'val/loss/dataloader_idx_" in run.error


def test_name_logged_only_per_validation_step_is_explained(pl, fit):
    def validation_step(self, batch, index):
        self.log("val/loss", 1.0, on_step=True, on_epoch=False)

    hooks = {"validation_step": validation_step}
    assert "on_epoch=True" in fit(pl.callbacks.EarlyStopping("val/loss", strict=False), hooks=hooks).error


def manual(**hooks):
    def training_step(self, batch, index):
        self.manual_backward(self.layer(batch).sum())
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [ReduceLROnPlateau(optimizer, patience=2)]

    return {
        "automatic_optimization": False,
        "training_step": training_step,
        "configure_optimizers": configure_optimizers,
        **hooks,
    }


def test_scheduler_never_stepped_under_manual_optimisation_warns_in_the_first_epoch(fit):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            raise InterruptedError

    run = fit(hooks=manual(on_train_epoch_start=on_train_epoch_start), raises=InterruptedError)
    assert_one_warning(run, "ReduceLROnPlateau has not been stepped")


def test_scheduler_stepped_by_hand_now_and_then_is_fine_and_its_drop_is_shown(fit, capsys):
    def on_train_epoch_end(self):
        if self.current_epoch >= 1:
            self.lr_schedulers().step(1.0)

    assert_silent(fit(hooks=manual(on_train_epoch_end=on_train_epoch_end)))
    assert (
        capsys.readouterr().out == "Epoch 4: ReduceLROnPlateau lowered the learning rate from 0.1 to 0.01.\n"
    )


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("build", [ReduceLROnPlateau, lambda optimizer: StepLR(optimizer, 1)])
def test_scheduler_built_but_not_returned_warns(fit, build, kept):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = build(optimizer)
        self.scheduler = scheduler if kept else None
        return optimizer

    assert_one_warning(fit(hooks={"configure_optimizers": configure_optimizers}), "not returned")


def test_scheduler_kept_and_stepped_by_the_module_is_fine(fit):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.decay = StepLR(optimizer, 1)
        return optimizer

    hooks = {
        "configure_optimizers": configure_optimizers,
        "on_train_epoch_end": lambda self: self.decay.step(),
    }
    assert_silent(fit(hooks=hooks))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"patience": 5}, "patience=5"),
        ({"patience": 2, "config": {"frequency": 2}}, "allows 3"),
        ({"config": {"frequency": 7}}, '"frequency": 7'),
        ({"min_lr": 0.1}, "min_lr=0.1"),
        ({"lr": 1e-8}, "eps=1e-08"),
    ],
)
def test_scheduler_that_can_never_fire_warns(fit, settings, cause):
    run = fit(hooks={"configure_optimizers": plateau("val/loss", **settings)})
    assert_one_warning(run, "can never lower", cause)
    assert run.trainer.optimizers[0].param_groups[0]["lr"] == settings.get("lr", 0.1)


def test_longest_patience_that_can_fire_is_fine_and_the_drop_is_shown(fit, capsys):
    assert_silent(fit(hooks={"configure_optimizers": plateau("val/loss", patience=4)}))
    assert (
        capsys.readouterr().out == "Epoch 5: ReduceLROnPlateau lowered the learning rate from 0.1 to 0.01.\n"
    )


def test_rate_at_its_floor_after_a_resume_is_fine(fit, tmp_path):
    hooks = {"configure_optimizers": plateau("val/loss", min_lr=0.01)}
    fit(hooks=hooks).trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_silent(fit(hooks=hooks, max_epochs=8, ckpt_path=tmp_path / "end.ckpt"), epochs=8)


def test_warm_up_from_zero_beside_a_plateau_scheduler_is_fine(fit):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        later = {"scheduler": ReduceLROnPlateau(optimizer, patience=1), "monitor": "val/loss"}
        return [optimizer], [LambdaLR(optimizer, lambda epoch: min(epoch, 1)), later]

    assert_silent(fit(hooks={"configure_optimizers": configure_optimizers}))


def test_early_stopping_that_beats_the_scheduler_warns(pl, fit):
    hooks = {"configure_optimizers": plateau("val/loss", patience=2)}
    run = fit(pl.callbacks.EarlyStopping("val/loss", patience=2), hooks=hooks)
    assert_one_warning(run, "EarlyStopping(patience=2)", "above 3")
    assert run.trainer.optimizers[0].param_groups[0]["lr"] == 0.1
    assert fit(pl.callbacks.EarlyStopping("val/loss", patience=3), hooks=hooks).warnings == []


def test_mode_max_on_a_loss_warns(pl, fit):
    assert_one_warning(
        fit(hooks={"configure_optimizers": plateau("val/loss", mode="max")}), 'Pass mode="min"'
    )
    assert_one_warning(fit(pl.callbacks.ModelCheckpoint(monitor="val/loss", mode="max")), "ModelCheckpoint")


def test_name_that_speaks_for_both_modes_is_left_alone(pl, fit):
    hooks = {"validation_step": lambda self, batch, index: self.log("error_detection_f1", 0.5)}
    assert_silent(fit(pl.callbacks.ModelCheckpoint(monitor="error_detection_f1", mode="max"), hooks=hooks))


def test_flat_negative_metric_with_a_relative_threshold_warns(fit):
    def logging(value):
        return {"validation_step": lambda self, batch, index: self.log("elbo", value(self.current_epoch))}

    relative = {"configure_optimizers": plateau("elbo")}
    assert_one_warning(fit(hooks=relative | logging(lambda epoch: -5.0)), 'threshold_mode="abs"')
    assert_silent(fit(hooks=relative | logging(lambda epoch: -5.0 - epoch)))
    absolute = {"configure_optimizers": plateau("elbo", threshold_mode="abs")}
    assert_silent(fit(hooks=absolute | logging(lambda epoch: -5.0)))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_stale_values_between_validations_warn(fit, sanity_steps):
    hooks = {"configure_optimizers": plateau("val/loss", config={"strict": False})}
    run = fit(hooks=hooks, check_val_every_n_epoch=4, num_sanity_val_steps=sanity_steps)
    assert_one_warning(run, '"frequency": 4')


@pytest.mark.parametrize("hook", ["validation_step", "on_train_epoch_end"])
def test_metric_that_stops_being_logged_warns(fit, hook):
    def log(self, *args):
        if self.current_epoch < 2:
            self.log("score", 1.0 - self.current_epoch)

    assert_one_warning(fit(hooks={"configure_optimizers": plateau("score"), hook: log}), "stale")


@pytest.mark.parametrize("name", ["loss", "loss_epoch", "loss_step"])
def test_name_logged_on_step_and_on_epoch_is_fine(fit, name):
    def training_step(self, batch, index):
        self.log("loss", 1.0, on_step=True, on_epoch=True)
        return self.layer(batch).sum()

    assert_silent(fit(hooks={"training_step": training_step, "configure_optimizers": plateau(name)}))


@pytest.mark.parametrize("strict", [True, False])
def test_name_logged_only_at_the_end_of_a_training_epoch_is_fine(pl, fit, strict):
    hooks = {
        "on_train_epoch_end": lambda self: self.log("val_loss", 1.0),
        "configure_optimizers": plateau("val_loss", config={"strict": strict}),
    }
    stopping = pl.callbacks.EarlyStopping("val_loss", patience=9, strict=strict)
    assert_silent(fit(stopping, pl.callbacks.ModelCheckpoint(monitor="val_loss"), hooks=hooks))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_validation_every_third_epoch_is_fine(pl, fit, sanity_steps):
    hooks = {"configure_optimizers": plateau("val/loss", config={"frequency": 3}, patience=0)}
    callbacks = pl.callbacks.EarlyStopping("val/loss"), pl.callbacks.ModelCheckpoint(monitor="val/loss")
    assert_silent(fit(*callbacks, hooks=hooks, check_val_every_n_epoch=3, num_sanity_val_steps=sanity_steps))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_right_name_read_before_the_first_validation_is_not_called_a_typo(fit, sanity_steps):
    hooks = {"configure_optimizers": plateau("val/loss")}
    run = fit(hooks=hooks, check_val_every_n_epoch=3, num_sanity_val_steps=sanity_steps, raises=Exception)
    (warning,) = run.warnings
    assert "before validation has run" in warning and '"frequency": 3' in warning
    assert "Did you mean" not in warning + run.error


def test_name_that_is_logged_only_in_later_epochs_is_fine(pl, fit):
    def on_validation_epoch_end(self):
        if self.current_epoch >= 3:
            self.log("val/loss_ema", 1.0)

    stopping = pl.callbacks.EarlyStopping("val/loss_ema", patience=9, strict=False)
    assert_silent(fit(stopping, hooks={"on_validation_epoch_end": on_validation_epoch_end}))


def test_name_that_the_code_never_gets_to_log_warns_at_the_end(pl, fit):
    hooks = {"on_validation_epoch_end": lambda self: self.current_epoch > 99 and self.log("fid", 1.0)}
    assert_one_warning(fit(pl.callbacks.EarlyStopping("fid", strict=False), hooks=hooks), "never logged")


def test_checkpoints_by_step_count_are_fine(pl, fit):
    assert_silent(fit(pl.callbacks.ModelCheckpoint(monitor="step", mode="max", filename="{epoch}-{step}")))


def test_run_cut_short_by_max_steps_is_fine(pl, fit):
    run = fit(pl.callbacks.EarlyStopping("val/loss", patience=9), max_steps=5)
    assert (run.error, run.warnings, run.steps) == ("", [], 5)


def test_fast_dev_run_is_not_told_that_it_is_too_short(fit):
    run = fit(hooks={"configure_optimizers": plateau("val/loss")}, fast_dev_run=True)
    assert (run.error, run.warnings, run.steps) == ("", [], 1)


def test_guarded_callback_can_be_copied_in_mid_run(pl, fit):
    stopping, copies = pl.callbacks.EarlyStopping("val/loss", patience=9), []
    hooks = {"on_train_epoch_end": lambda self: copies.append(copy.deepcopy(stopping))}
    assert_silent(fit(stopping, hooks=hooks))
    assert copies[-1]._run_early_stopping_check.__self__ is copies[-1]


def test_callbacks_that_replace_the_scheduler_are_fine(pl, fit):
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3)
    assert_silent(fit(averaging, hooks={"configure_optimizers": plateau("val/loss")}))


@pytest.mark.parametrize("name", ["val/loss", "val_loss"])
def test_guard_leaves_nothing_behind(pl, fit, name):
    constructor, stopping = ReduceLROnPlateau.__init__, pl.callbacks.EarlyStopping(name)
    trainer = fit(stopping).trainer
    assert ReduceLROnPlateau.__init__ is constructor
    for touched in (stopping, trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert not [key for key in vars(touched) if callable(getattr(type(touched), key, None))]
    assert copy.deepcopy(trainer.callbacks[-1])._watch is None
