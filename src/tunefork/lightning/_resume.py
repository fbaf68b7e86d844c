"""Going on from a trial's checkpoint as if the Trainer had never stopped."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tunefork._values import flatten, to_plain
from tunefork._worker import session
from tunefork._worker.protocol import ATTEMPT_VARIABLE, TOKEN_VARIABLE
from tunefork.lightning import _mutation, _random_state
from tunefork.lightning._base import Callback, after, from_every_rank, wrap

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_KEY = "tunefork"
_FIT_COUNT = ".lightning-fits"
_VERSION = re.compile(r"version_\d+")


class Resumption(Callback):
    """Adds to checkpoints what Lightning leaves out, and puts it back. The Tune callbacks bring one along.

    A *settled* checkpoint is one taken with a step or an epoch wholly over. Lightning expects checkpoints
    from inside its hooks, and on restart repeats or skips things to make up for that: a validation, a plateau
    step. After a settled one there is nothing to make up for, so its restart logic is switched off.
    """

    def __init__(self) -> None:
        self._fit = 0
        self._built: _mutation.Settings = {}
        self._settled: dict[str, Any] | None = None
        self._loaded: dict[str, Any] = {}
        self._complaint = ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded, self._complaint = {}, ""
        if stage == "fit" and (trial := session.current()) is not None:
            self._fit = trainer.strategy.broadcast(_count_fit(trial) if trainer.is_global_zero else 0)
            after(trainer, trainer.strategy, "setup_optimizers", partial(self._note_build, trainer))
            if trial.assignment.checkpoint is not None:
                connector = trainer._checkpoint_connector
                wrap(trainer, connector, "resume_start", partial(self._load, trainer, trial))
                wrap(trainer, connector, "restore", partial(self._keeping_loaded, connector))

    def save(self, trainer: Trainer, path: str, settled: bool, epoch_over: bool) -> None:
        """Every rank must call this: it holds a barrier."""
        if settled:
            self._settled = {
                "epoch_over": epoch_over,
                "should_stop": bool(trainer.should_stop),
                "metrics": {k: v.cpu() for k, v in trainer.callback_metrics.items() if torch.is_tensor(v)},
                "random": from_every_rank(trainer, _random_state.capture(trainer.strategy.root_device)),
            }
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._settled = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = {
            "fit": self._fit,
            "built": self._built,
            "saved": _mutation.settings_of(trainer),
            "settled": self._settled,
        }
        if self._settled and self._settled["epoch_over"]:
            # Like Lightning's own checkpoints, name the epoch that has ended and not the next.
            checkpoint["epoch"] -= 1

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = checkpoint.get(_KEY, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trial = session.current()
        if trial is not None and self._complaint:
            trial.notify(self._complaint)
        if trial is None or not self._loaded:
            return
        _mutation.apply_changes(trainer, self._loaded["built"], self._loaded["saved"], self._built)
        changed = _changed_keys(trial)
        if self._built == self._loaded["built"]:
            for key in sorted(changed):
                if key.rpartition("/")[2] in ("lr", "learning_rate"):
                    trial.notify(
                        f"The config's {key!r} has changed since the checkpoint, but configure_optimizers "
                        "built the same optimiser as before. Make the model from the config, not with "
                        "load_from_checkpoint, which brings back the old hyperparameters."
                    )
        if settled := self._loaded["settled"]:
            _continue_after(trainer, settled)
            # What stopped early under one config gets another chance under a new one.
            trainer.should_stop = settled["should_stop"] and not changed

    def _note_build(self, trainer: Trainer) -> None:
        self._built = _mutation.settings_of(trainer)

    def _load(
        self,
        trainer: Trainer,
        trial: session.Session,
        original: Callable[..., None],
        path: Any = None,
        **options: Any,
    ) -> None:
        connector, folder = trainer._checkpoint_connector, str(trial.assignment.checkpoint)
        automatic = not path
        if automatic:
            path = self._own_file(trainer, folder)
        own = path and os.path.abspath(path).startswith(folder + os.sep)
        if own:
            trial.checkpoint()  # The tuner warns of trials that never ask for it.
            if options.get("weights_only", False) is None:
                # The trial wrote this file itself, and its hyperparameters may be of any type.
                options["weights_only"] = False
        original(path, **options)
        fit = connector._loaded_checkpoint.get(_KEY, {}).get("fit", 1)
        if automatic and path and fit != self._fit:
            original(None)
            connector._loaded_checkpoint = {}
            if fit == 0:
                self._complaint = (
                    "The trial's checkpoint was saved outside Trainer.fit, so training starts afresh. Give "
                    "validate() and test() a Trainer without TuneReportCheckpointCallback."
                )
            elif fit > self._fit:
                self._complaint = (
                    f"The trial's checkpoint is from call {fit} of Trainer.fit, so call {self._fit} starts "
                    "afresh. Skip it when tune.get_checkpoint() is set and pass ckpt_path yourself, or use "
                    "the Tune callback in the last fit only."
                )
        elif own and fit == self._fit:
            states = connector._loaded_checkpoint.get("callbacks", {})
            _keep_best_models(trainer, states, str(trial.assignment.folder))

    def _keeping_loaded(
        self, connector: Any, restore: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """LearningRateFinder restores a checkpoint of its own, which would drop ours half restored."""
        kept = connector._loaded_checkpoint, self._loaded
        restore(*args, **kwargs)
        connector._loaded_checkpoint, self._loaded = kept

    def _own_file(self, trainer: Trainer, folder: str) -> str | None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        names = [name for each in callbacks if (name := getattr(each, "_resumes_from", None))]
        for name in names:
            if os.path.exists(os.path.join(folder, name)):
                return os.path.join(folder, name)
        if names:
            self._complaint = (
                f"The trial's checkpoint, {folder}, holds no {names[0]!r}, so the Trainer starts afresh. "
                "Pass the right filename= to TuneReportCheckpointCallback, or ckpt_path= to Trainer.fit."
            )
        return None


def _continue_after(trainer: Trainer, settled: dict[str, Any]) -> None:
    fit_loop, device = trainer.fit_loop, trainer.strategy.root_device
    trainer.callback_metrics.update({name: value.to(device) for name, value in settled["metrics"].items()})
    if len(settled["random"]) == trainer.world_size:
        _random_state.restore(settled["random"][trainer.global_rank], device)

    def forget_restart() -> None:
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop._restarting = False
            # Later versions keep more flags, and clear them with this.
            getattr(loop, "on_iteration_done", lambda: None)()

    if settled["epoch_over"]:
        forget_restart()
    else:
        # Until the epoch has begun, the flags are what keeps its count of batches.
        after(trainer, fit_loop.epoch_loop, "on_run_start", forget_restart)


def _keep_best_models(trainer: Trainer, states: dict[str, Any], trial_folder: str) -> None:
    """A restart gets a new logger version, and a ModelCheckpoint whose folder has moved forgets its best."""
    for each in trainer.checkpoint_callbacks:
        state = states.get(each.state_key, {})
        then, now = state.get("dirpath"), getattr(each, "dirpath", None)
        if (
            then
            and now
            and _VERSION.sub("", str(then)) == _VERSION.sub("", str(now))
            # After an exploit the files are another trial's, which this one must not delete.
            and Path(then).resolve().is_relative_to(Path(trial_folder).resolve())
            and all(map(os.path.exists, state.get("best_k_models", ())))
        ):
            each.dirpath = then  # type: ignore[attr-defined]


def _changed_keys(trial: session.Session) -> set[str]:
    if trial.assignment.trained_with is None:
        return set()
    then, now = (flatten(to_plain(each)) for each in (trial.assignment.trained_with, trial.assignment.config))
    return {key for key in now if then.get(key) != now[key]}


def _count_fit(trial: session.Session) -> int:
    """Which call of `fit` in this attempt this is. A file keeps count, as each may run in a new process."""
    # Attempts are numbered anew when a search is restored; the token tells those runs apart.
    attempt = hashlib.sha256((os.environ[TOKEN_VARIABLE] + os.environ[ATTEMPT_VARIABLE]).encode()).hexdigest()
    path = Path(trial.assignment.folder, _FIT_COUNT)
    count = 1 + (path.read_text().count(attempt) if path.exists() else 0)
    path.write_text(f"{attempt}\n" * count)
    return count
