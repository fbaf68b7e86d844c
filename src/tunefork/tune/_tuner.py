"""The `Tuner`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunefork._analysis.experiment import Experiment, load
from tunefork._errors import FolderError, OptionError, TuneError
from tunefork._space.tree import leaves, name_of
from tunefork._store.journal import JOURNAL, Scan
from tunefork._values import Config, copied
from tunefork.tune._configs import RunConfig, TuneConfig, local_path
from tunefork.tune._launch import Resume, launch
from tunefork.tune._options import known_fields, known_options, of_kind
from tunefork.tune._results import ExperimentAnalysis, ResultGrid
from tunefork.tune._stored import StoredSettings
from tunefork.tune._trainables import bound

if TYPE_CHECKING:
    from datetime import timedelta


@known_fields
class Tuner:
    """One search: a trainable, a search space and their settings."""

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Config | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        of_kind("tune_config", tune_config, TuneConfig, "a TuneConfig")
        of_kind("run_config", run_config, RunConfig, "a RunConfig")
        self._trainable, self._space = bound(trainable), checked_space(param_space)
        self._tune, self._run = tune_config or TuneConfig(), run_config or RunConfig()
        self._experiment: Experiment | None = None

    def fit(self) -> ResultGrid:
        """Run the search. Failed trials don't raise: they are in the result's `errors`."""
        self._experiment = launch(self._trainable, self._space, self._tune, self._run, None)
        return self.get_results()

    def get_results(self) -> ResultGrid:
        if self._experiment is None:
            raise _NotRunError(
                "There are no results yet. Call fit(), or use Tuner.restore(path).get_results()."
            )
        return ResultGrid(ExperimentAnalysis(self._experiment))

    @classmethod
    @known_options
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any = None,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Config | None = None,
        storage_filesystem: None = None,
        *,
        num_samples: int | None = None,
        time_budget_s: float | timedelta | None = None,
    ) -> Tuner:
        """A tuner for an existing folder. `get_results` only reads it; `fit` goes on with the search.

        `num_samples` and `time_budget_s` are new totals, with which a finished search can be extended.
        `fit` unpickles the folder's settings, so resume only folders that you trust.
        """
        if resume_errored and restart_errored:
            raise OptionError(
                "Failed trials can be resumed or restarted, not both. Pass just one of the two."
            )
        folder = Path(local_path(path, storage_filesystem))
        if not (folder / JOURNAL).is_file():
            load(folder)
        errored = "resume" if resume_errored else "restart" if restart_errored else "skip"
        again = Resume(folder, "resume" if resume_unfinished else "skip", errored)  # type: ignore[arg-type]
        return _Restored(
            again, trainable, param_space, {"num_samples": num_samples, "time_budget_s": time_budget_s}
        )

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: None = None) -> bool:
        """Whether `path` holds a tunefork run, finished or not."""
        return (Path(local_path(path, storage_filesystem)) / JOURNAL).is_file()


class _Restored(Tuner):
    def __init__(self, again: Resume, trainable: Any, space: Config | None, totals: dict[str, Any]) -> None:
        self._again = again
        self._given = None if trainable is None else bound(trainable)
        self._given_space = None if space is None else checked_space(space)
        self._totals = {name: total for name, total in totals.items() if total is not None}
        self._experiment = None

    def fit(self) -> ResultGrid:
        path = self._again.path
        refuse_unless_ours(path)
        recorded = _recorded_totals(path)
        stored = StoredSettings(path)
        trainable = self._given or stored.trainable()
        if trainable.resources is None:
            trainable = replace(trainable, resources=stored.resources())
        space = self._given_space
        if space is None:
            space = stored.option("param_space", "Pass it: Tuner.restore(path, trainable, param_space=...).")
        tune = replace(stored.tune_config(), **{**recorded, **self._totals})
        self._experiment = launch(trainable, space, tune, stored.run_config(), self._again)
        return self.get_results()

    def get_results(self) -> ResultGrid:
        return ResultGrid(ExperimentAnalysis(self._experiment or self._again.path))


class _NotRunError(TuneError, RuntimeError):
    pass


def checked_space(space: Any) -> Config:
    of_kind("The search space", space, Mapping, "a dict")
    checked: Config = copied(dict(space or {}))
    for path, leaf in leaves(checked):
        if type(leaf).__module__.startswith("ray.tune"):
            raise OptionError(f"{name_of(path)!r} in the search space comes from Ray. Use tunefork's tune.")
    return checked


def refuse_unless_ours(path: Path) -> None:
    if not (path / JOURNAL).is_file():
        raise FolderError(
            f"{path} has no {JOURNAL}, so there is no tunefork run to resume. A Ray Tune folder can be read, "
            "but only Ray can resume it."
        )


def _recorded_totals(path: Path) -> dict[str, Any]:
    """Those of the latest run, which may itself have extended the search."""
    started = Scan(path).latest_start()
    return {"num_samples": started.num_samples, "time_budget_s": started.time_budget_s} if started else {}
