"""Each trial along its steps: the objective, and the learning rate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tunefork._analysis.scores import STEP
from tunefork._analysis.wording import counted
from tunefork._errors import listed
from tunefork._values import finite
from tunefork._views.figures.chart import (
    BLUE,
    MUTED,
    WINNER,
    Chart,
    NothingToDraw,
    Spec,
    axis,
    dots,
    label,
    panel,
)
from tunefork._views.figures.kept import KeptTrial
from tunefork._views.figures.lines import MOST_EACH, allowance, bundle, path_of, single
from tunefork._views.figures.scales import Scale, score_scale
from tunefork._views.figures.study import Study

_RATES_SHOWN = 4
_DROPS_TOLD = 8


def learning_curves(study: Study) -> Chart:
    if not study.has_values:
        study.required_rule()
    assert study.metric
    series = [study.values(trial) for trial in study.trials]
    scale = score_scale(series, study.mode)
    traces, notes = _trials(study, study.metric, study.trials)
    caption = "A line for each trial."
    if study.cut_short:
        caption += " Grey ones ended early: they were stopped, or failed."
    if study.is_pbt:
        caption += " A line jumps where its trial took another's weights."
    notes += scale.notes("trial", "Double-click to see everything.")
    return Chart(
        "Learning curves", caption, [panel(traces, step_axis(study), scale.axis(study.metric))], notes
    )


def learning_rate(study: Study) -> Chart:
    names = list(dict.fromkeys(name for trial in study.trials for name in trial.rates()))
    panels, notes, told = [], [], []
    for name in names[:_RATES_SHOWN]:
        trials = [trial for trial in study.trials if name in trial.rates()]
        values = [value for trial in trials for value in map(finite, trial.column(name)) if value is not None]
        if not values:
            continue
        traces, thinned = _trials(study, name, trials, stepped=True)
        notes += thinned
        if study.leaders and (winner := study.leaders[0]) in trials:
            drops = _drops(winner.steps(), winner.column(name))
            texts = [f"{before:.3g} → {after:.3g} at step {step:g}" for step, before, after in drops]
            xs, ys = [drop[0] for drop in drops], [drop[2] for drop in drops]
            traces.append(dots("drop", xs, ys, texts, color=WINNER, symbol="triangle-down", size=11))
            story = f"dropped {listed(texts, _DROPS_TOLD)}" if drops else "had no sudden drop"
            told.append(f"In the best trial, {name} {story}.")
        scale = Scale(min(values), max(values), 0 < 4 * min(values) <= max(values))
        panels.append(panel(traces, step_axis(study), scale.axis(name), 300))
    if not panels:
        raise NothingToDraw(
            "No trial reported a learning rate. Report it as 'lr' or 'learning_rate', or add Lightning's "
            "LearningRateMonitor."
        )
    if len(names) > _RATES_SHOWN:
        notes.append(f"Not drawn: {listed(names[_RATES_SHOWN:], 6)}.")
    caption = " ".join(told) or "The rate that each trial reported."
    return Chart("Learning rate", caption, panels, list(dict.fromkeys(notes)))


def step_axis(study: Study) -> Spec:
    last = max((max(trial.steps(), default=0) for trial in study.trials), default=0)
    return axis(STEP, dtick=1) if last <= 8 else axis(STEP)


def _trials(
    study: Study, name: str, trials: Sequence[KeptTrial], stepped: bool = False
) -> tuple[list[Spec], list[str]]:
    winner = study.leaders[0] if study.leaders else None
    shape = "hv" if stepped else "linear"
    # An exploit can break a line in the middle of a steady stretch.
    sparse = stepped and not study.is_pbt
    columns = {trial: _corners(trial.column(name)) if sparse else trial.column(name) for trial in trials}
    lengths = {trial: len(column) - column.count(None) for trial, column in columns.items()}
    others = [trial for trial in trials if trial is not winner]
    most = allowance([lengths[trial] for trial in others])
    traces: list[Spec] = []
    for title, colour, cut in (("ended early", MUTED, True), ("other trials", BLUE, False)):
        group = [trial for trial in others if (trial in study.cut_short) == cut]
        paths = [path_of(label(t.trial_id), t.steps(), columns[t], most, study.is_pbt) for t in group]
        paths = [path for path in paths if path.xs]
        opacity = (0.7 if cut else 0.55) * min(1, (40 / max(len(paths), 1)) ** 0.6)
        title = title if winner or cut else "trials"
        traces += bundle(f"{title} ({len(paths):,})", paths, colour, opacity, shape=shape)
    notes = []
    if thinned := sum(lengths[trial] > most for trial in others):
        notes.append(f"Thinned: {counted(thinned, 'curve')} drawn through {most:,} points each.")
    if winner in lengths:
        title = f"best: {label(winner.trial_id, 28)}"
        path = path_of(title, winner.steps(), columns[winner], exploited=study.is_pbt)
        traces.append(single(path, WINNER, 2.5, shape=shape))
        if lengths[winner] > MOST_EACH:
            notes.append(f"Thinned: the best trial's curve is drawn through {MOST_EACH:,} points.")
    return traces, notes


def _corners(rates: list[Any]) -> list[Any]:
    """Without the middle of each steady stretch, so that thinning doesn't move a drop."""
    inner = zip(rates, rates[1:], rates[2:], strict=False)
    middle = [None if before == rate == after else rate for before, rate, after in inner]
    return [rates[0], *middle, rates[-1]] if middle else rates


def _drops(steps: Sequence[float], values: Sequence[object]) -> list[tuple[float, float, float]]:
    """Falls from or to a steady rate. A smooth decay falls at every step, and has none."""
    points = [(step, rate) for step, rate in zip(steps, map(finite, values), strict=True) if rate is not None]
    rates = [rate for _, rate in points]
    return [
        (points[at][0], rates[at - 1], rates[at])
        for at in range(1, len(rates))
        if rates[at] < 0.96 * rates[at - 1]
        and ((at > 1 and rates[at - 2] == rates[at - 1]) or rates[at + 1 : at + 2] == [rates[at]])
    ]
