"""The figures of `tunefork report`, one call each, and the page itself.

Each function takes an `Experiment`, a `ResultGrid`, an `ExperimentAnalysis` or a path. A figure is a Plotly
figure, which shows in a notebook. `metric` and `mode` default to the run's own, and `scope` is as in
`Experiment.best`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from tunefork._analysis.experiment import Experiment, load
from tunefork._errors import OptionError
from tunefork._store import files
from tunefork._views.figures import learning, means, population, spending
from tunefork._views.figures import parameters as _parameters
from tunefork._views.figures.chart import Chart
from tunefork._views.figures.study import Study

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

__all__ = [
    "best_so_far",
    "family_tree",
    "learning_curves",
    "learning_rate",
    "mean_curves",
    "parallel_coordinates",
    "parameters",
    "report",
    "schedule",
]


class _Results(Protocol):
    @property
    def experiment(self) -> Experiment: ...


_Run: TypeAlias = Experiment | _Results | str | os.PathLike[str]
_Keys: TypeAlias = str | Sequence[str] | None


def best_so_far(run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last") -> Figure:
    """The best score so far against the training time of all trials together."""
    return _figure(spending.best_so_far, _study(run, metric, mode, scope))


def learning_curves(
    run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last"
) -> Figure:
    """Each trial's metric by step, with the best marked and those that ended early muted."""
    return _figure(learning.learning_curves, _study(run, metric, mode, scope))


def parameters(run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last") -> Figure:
    """Each parameter against the score."""
    return _figure(_parameters.parameters, _study(run, metric, mode, scope))


def parallel_coordinates(
    run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last"
) -> Figure:
    """A line for each trial, through its parameters to its score."""
    return _figure(_parameters.parallel_coordinates, _study(run, metric, mode, scope))


def family_tree(run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last") -> Figure:
    """Which PBT trial took whose weights, with the winner's ancestry marked."""
    return _figure(population.family_tree, _study(run, metric, mode, scope))


def schedule(run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last") -> Figure:
    """The configs that trained the PBT winner's weights, beside the trial's own history."""
    return _figure(population.schedule, _study(run, metric, mode, scope))


def learning_rate(
    run: _Run, metric: str | None = None, mode: str | None = None, scope: str = "last"
) -> Figure:
    """The learning rate that each trial reported, with the best trial's drops marked."""
    return _figure(learning.learning_rate, _study(run, metric, mode, scope))


def mean_curves(
    run: _Run,
    metric: str | None = None,
    mode: str | None = None,
    scope: str = "last",
    *,
    by: _Keys = None,
    ignore: _Keys = None,
) -> Figure:
    """Each arrangement's mean curve, 95% interval and n. `by` and `ignore` are as in `Experiment.rank`."""
    return _figure(means.mean_curves, _study(run, metric, mode, scope, by, ignore))


def report(
    run: _Run,
    out: str | os.PathLike[str] = "report.html",
    *,
    metric: str | None = None,
    mode: str | None = None,
    scope: str = "last",
    by: _Keys = None,
    ignore: _Keys = None,
) -> Path:
    """Write the page that `tunefork report` writes, and give its path."""
    from tunefork._views.report.page import render

    study = _study(run, metric, mode, scope, by, ignore)
    path, source = Path(out).expanduser().resolve(), study.record.path.resolve()
    if path.is_file() and path.is_relative_to(source) and path.suffix not in (".html", ".htm"):
        raise OptionError(
            f"{out} is a file of the run that is being read. Choose another, such as report.html."
        )
    if path.exists() and not path.is_file():
        raise OptionError(f"{out} is not a file. Give the page's name too, as in report.html.")
    page = render(study).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, page)
    except OSError as error:
        raise OptionError(f"{out} can't be written: {error.strerror}. Choose another place.") from None
    return path


def _study(
    run: _Run, metric: str | None, mode: str | None, scope: str, by: _Keys = None, ignore: _Keys = None
) -> Study:
    experiment = load(run) if isinstance(run, (str, os.PathLike)) else getattr(run, "experiment", run)
    if not isinstance(experiment, Experiment):
        raise OptionError(
            "Give an Experiment, a ResultGrid, an ExperimentAnalysis or the path of a run, not a "
            f"{type(run).__name__}."
        )
    # An analysis may have been given an objective that its folder doesn't record.
    analysis = getattr(run, "_experiment_analysis", run)
    own = getattr(analysis, "default_metric", None)
    if metric in (None, own):
        metric, mode = own, mode or getattr(analysis, "default_mode", None)
    return Study(experiment, metric, mode, scope, by, ignore)


def _figure(draw: Callable[[Study], Chart], study: Study) -> Figure:
    from tunefork._views.figures.notebook import figure_of

    study.refuse_unknown_metric()
    return figure_of(draw(study), study.guesses())
