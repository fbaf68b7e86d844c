"""Ray Tune's `ResultGrid` and `ExperimentAnalysis`, as views of an `Experiment`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from textwrap import indent
from typing import TYPE_CHECKING, Any, overload

from tunefork._analysis.best import winner
from tunefork._analysis.experiment import Experiment, load, table_row, table_rows
from tunefork._analysis.scores import STEP, Rule, rule_for, score_rows, unusable
from tunefork._checkpoint import Checkpoint
from tunefork._errors import OptionError
from tunefork._values import Config, Row, flatten
from tunefork.tune._results_trial import (
    Result,
    Trial,
    best_checkpoint,
    local_filesystem,
    ranked_result,
    refuse_filesystem,
)

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ExperimentAnalysis", "Result", "ResultGrid"]

_RESULTS_SHOWN = 20


class _ByTrial(dict[str, Any]):
    """Keyed by trial id. Older scripts look trials up by their folder, which works too."""

    def __init__(self, experiment: Experiment, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._experiment = experiment

    def __missing__(self, key: str) -> Any:
        try:
            return self.get(self._experiment.trial(key).trial_id)
        except OptionError:
            raise KeyError(key) from None


class ExperimentAnalysis:
    """What `tune.run` returns. It also opens a folder, of tunefork or of Ray Tune, finished or not."""

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str] | Experiment,
        *,
        storage_filesystem: None = None,
        trials: Sequence[Any] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        refuse_filesystem(storage_filesystem)
        if default_mode not in (None, "min", "max"):
            raise OptionError(f"default_mode must be 'min' or 'max', not {default_mode!r}.")
        source = experiment_checkpoint_path
        self.experiment = source if isinstance(source, Experiment) else load(source)
        if trials is not None:
            from copy import copy

            record = copy(self.experiment.record)
            record.trials = [self.experiment.trial(trial) for trial in trials]
            self.experiment = Experiment(record)
        self.default_metric = default_metric or self.experiment.metric
        self.default_mode = default_mode or self.experiment.mode

    @property
    def experiment_path(self) -> str:
        return str(self.experiment.path)

    @cached_property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def best_trial(self) -> Trial:
        return self.get_best_trial()

    @property
    def best_config(self) -> Config:
        return self.get_best_config()

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        if self.best_trial._record.taken_checkpoint():
            return self.best_trial.checkpoint
        checkpoint: Checkpoint | None = self.get_best_checkpoint(self.best_trial)
        return checkpoint

    @property
    def best_logdir(self) -> str:
        return self.get_best_logdir()

    best_path = best_logdir

    @property
    def best_dataframe(self) -> pd.DataFrame:
        return self.best_trial._frame()

    @property
    def best_result(self) -> Row:
        return self._best_result(None, None, "last", True).metrics or {}

    @property
    def best_result_df(self) -> pd.DataFrame:
        import pandas as pd

        result = self.best_result
        return pd.DataFrame([table_row(self.experiment.trial(result["trial_id"]), result)]).set_index(
            "trial_id"
        )

    @property
    def results(self) -> dict[str, Row]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> pd.DataFrame:
        """Each trial's last result, indexed by trial id."""
        import pandas as pd

        rows = []
        for trial in self.trials:
            nested = trial._record.nested_rows()
            last = table_row(trial._record, trial._dressed(nested[-1] if nested else {}))
            earlier = (key for row in trial._record.rows() for key in row if key != "should_checkpoint")
            rows.append(last | {key: None for key in earlier if key not in last})
        return _with_blanks(pd.DataFrame(rows, columns=None if rows else ["trial_id"])).set_index("trial_id")

    @cached_property
    def trial_dataframes(self) -> dict[str, pd.DataFrame]:
        return _ByTrial(self.experiment, {trial.trial_id: trial._frame() for trial in self.trials})

    def fetch_trial_dataframes(self) -> dict[str, pd.DataFrame]:
        return self.trial_dataframes

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> pd.DataFrame:
        """One row for each trial that reported: its last, or with a `mode`, its best by `metric`."""
        import pandas as pd

        rule = self._rule(metric, mode, "all") if mode else None
        chosen = []
        any_scored = False
        for trial in self.trials:
            rows = table_rows(trial._record)
            if rows:
                found = score_rows(rows, rule) if rule else None
                any_scored = any_scored or found is not None
                blanks = dict.fromkeys(key for row in rows for key in row)
                chosen.append(blanks | rows[found[1] if found else -1] | {"logdir": trial.path})
        frame = pd.DataFrame(chosen)
        if rule and not any_scored:
            raise unusable(self.experiment.record, rule.metric)
        if metric and chosen and metric not in frame:
            raise unusable(self.experiment.record, metric)
        return _with_blanks(frame)

    def get_all_configs(self, prefix: bool = False) -> dict[str, Config]:
        configs = {t.trial_id: flatten(t.config, "config/") if prefix else t.config for t in self.trials}
        return _ByTrial(self.experiment, configs)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial:
        """Raises `MetricError`, with the cause, where no trial can be ranked. NaN never wins."""
        score, _ = winner(self.experiment.record, self._rule(metric, mode, scope), not filter_nan_and_inf)
        return self._trials[score.trial.trial_id]

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Config:
        return self.get_best_trial(metric, mode, scope).config

    def get_best_logdir(self, metric: str | None = None, mode: str | None = None, scope: str = "last") -> str:
        return self.get_best_trial(metric, mode, scope).path

    def get_best_checkpoint(
        self, trial: Any, metric: str | None = None, mode: str | None = None, return_path: bool = False
    ) -> Any:
        """The trial's kept checkpoint with the best `metric`, or None where it has no checkpoint."""
        checkpoints = self._trial(trial)._checkpoints()
        if not checkpoints:
            return None
        if not (metric or self.default_metric):
            metric, mode = STEP, mode or self.default_mode or "max"
        checkpoint = best_checkpoint(checkpoints, self._rule(metric, mode, "all"))
        return checkpoint.path if return_path else checkpoint

    def get_last_checkpoint(
        self, trial: Any = None, metric: str = STEP, mode: str = "max"
    ) -> Checkpoint | None:
        """The newest checkpoint of `trial`. Without one, of the trial that `metric` and `mode` pick."""
        return (self.get_best_trial(metric, mode) if trial is None else self._trial(trial)).checkpoint

    def get_trial_checkpoints_paths(self, trial: Any, metric: str | None = None) -> list[tuple[str, Any]]:
        name = metric or self.default_metric or STEP
        return [(saved.path, flatten(row).get(name)) for saved, row in self._trial(trial)._checkpoints()]

    def __repr__(self) -> str:
        return f"ExperimentAnalysis({self.experiment_path!r})"

    @cached_property
    def _trials(self) -> dict[str, Trial]:
        return {record.trial_id: Trial(self.experiment, record) for record in self.experiment.trials}

    def _trial(self, trial: Any) -> Trial:
        return self._trials[self.experiment.trial(trial).trial_id]

    def _rule(self, metric: str | None, mode: str | None, scope: str) -> Rule:
        return rule_for(
            self.experiment.record, metric or self.default_metric, mode or self.default_mode, scope
        )

    def _best_result(self, metric: str | None, mode: str | None, scope: str, only_finite: bool) -> Result:
        rule = self._rule(metric, mode, scope)
        score, _ = winner(self.experiment.record, rule, not only_finite)
        return ranked_result(self._trials[score.trial.trial_id], rule, score.position)


class ResultGrid:
    """What `Tuner.fit` returns: a `Result` for each trial, in the order the trials were made."""

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        if not isinstance(experiment_analysis, ExperimentAnalysis):
            raise OptionError(
                f"ResultGrid takes an ExperimentAnalysis, not a {type(experiment_analysis).__name__}. "
                "To open a folder, write ResultGrid(ExperimentAnalysis(path))."
            )
        self._experiment_analysis = experiment_analysis
        self.experiment = experiment_analysis.experiment

    @property
    def experiment_path(self) -> str:
        return self._experiment_analysis.experiment_path

    @property
    def filesystem(self) -> Any:
        return local_filesystem()

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self if result.error]

    @property
    def num_errors(self) -> int:
        return sum(trial.status == "ERROR" for trial in self.experiment.trials)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status == "TERMINATED" for trial in self.experiment.trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """The best trial's result. Raises `MetricError`, with the cause, where no trial can be ranked.

        Its `metrics` are the trial's last, whatever the scope, unless that row has no finite `metric`: then
        they are the row that ranked it. `experiment.best(scope="all")` gives the peak's own row.
        """
        return self._experiment_analysis._best_result(metric, mode, scope, filter_nan_and_inf)

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> pd.DataFrame:
        """One row for each trial that reported: its last, or with a `filter_mode`, its best."""
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def __len__(self) -> int:
        return len(self.experiment.trials)

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    @overload
    def __getitem__(self, i: int) -> Result: ...
    @overload
    def __getitem__(self, i: slice) -> list[Result]: ...
    def __getitem__(self, i: int | slice) -> Result | list[Result]:
        return self._results[i]

    def __repr__(self) -> str:
        parts = [repr(result) for result in self[:_RESULTS_SHOWN]]
        if len(self) > _RESULTS_SHOWN:
            parts.append(f"and {len(self) - _RESULTS_SHOWN:,} more")
        return "ResultGrid<[\n" + indent(",\n".join(parts), "  ") + "\n]>"

    @cached_property
    def _results(self) -> list[Result]:
        return [Result._of(trial) for trial in self._experiment_analysis.trials]


def _with_blanks(frame: pd.DataFrame) -> pd.DataFrame:
    """A column that no chosen row fills holds NaN, like any other gap, so that arithmetic on it works."""
    return frame.astype({key: float for key in frame if frame[key].isna().all()})
