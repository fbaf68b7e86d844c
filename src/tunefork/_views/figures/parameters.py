"""The parameters against the score: one at a time, and all together."""

from __future__ import annotations

from collections.abc import Iterator

from tunefork._analysis.arrangements import is_seed
from tunefork._analysis.scores import Score
from tunefork._analysis.wording import counted, shown
from tunefork._errors import listed
from tunefork._views.figures.chart import (
    BLUE,
    INK,
    MUTED,
    WINNER,
    Chart,
    NothingToDraw,
    Spec,
    axis,
    label,
    panel,
)
from tunefork._views.figures.lines import Path, bundle, single
from tunefork._views.figures.marks import score_marks
from tunefork._views.figures.scales import Parameter, score_scale
from tunefork._views.figures.study import Study

_MOST_PANELS = 18
_MOST_AXES = 10
_MOST_TRIALS = 1500
_AXIS_PIXELS = 120


def parameters(study: Study) -> Chart:
    rule = study.required_rule()
    chosen, standing, notes = _chosen(study, _MOST_PANELS)
    scale = score_scale([[score.value] for score in standing], rule.mode)
    panels = []
    for parameter in chosen:
        points = [(parameter.place(study.configs[s.trial].get(parameter.key)), s) for s in standing]
        traces = list(score_marks(study, points, scale, parameter.key))
        panels.append(panel(traces, parameter.axis(), scale.axis(rule.metric), 250, showlegend=False))
    caption = "A dot for each trial, and a diamond for the best."
    if any(score.trial in study.cut_short for score in standing):
        caption += " Grey ones ended early, so their scores have less training behind them."
    if study.is_pbt:
        caption += " These are the final configs: the weights were trained with others before."
    notes += scale.notes("trial", "A triangle at the edge marks each.")
    return Chart("Each parameter against the score", caption, panels, notes, tiled=True)


def parallel_coordinates(study: Study) -> Chart:
    """Drawn with lines, since Plotly's own kind needs WebGL, which remote desktops and mail previews lack."""
    rule = study.required_rule()
    chosen, standing, notes = _chosen(study, _MOST_AXES)
    scale = score_scale([[score.value] for score in standing], rule.mode)

    def path(score: Score) -> Path:
        config = study.configs[score.trial]
        ys = [one.scale.share(one.place(config.get(one.key))) for one in chosen] + [scale.share(score.value)]
        return Path(f"{label(score.trial.trial_id)}: {score.value:.6g}", range(len(ys)), ys)

    winner = next(score for score in standing if score.trial is study.leaders[0])
    others = [path(score) for score in standing if score is not winner]
    good = min(max(len(others) // 5, 1), 25)
    lines = [
        *bundle("the rest", others[good:][::-1], MUTED, 0.55 if len(others) <= 100 else 0.2),
        *bundle(f"next {good} by score" if good > 1 else "runner-up", others[:good], BLUE, 0.7),
    ]
    lines = [trace | {"legendrank": 1500} if trace["line"]["color"] == BLUE else trace for trace in lines]
    best = path(winner)
    traces = [trace | {"hovertemplate": "%{text}<extra></extra>"} for trace in lines]
    traces.append(
        single(best, WINNER, 3)
        | {"name": "best trial", "text": best.name, "hovertemplate": "%{text}<extra></extra>"}
    )
    ticks = [[(one.scale.share(at), text) for at, text in one.ticks()] for one in chosen]
    ticks.append([(scale.share(at), f"{at:.4g}") for at in (scale.low, scale.high)])
    names = [_axis_name(one.key, one.scale.log) for one in chosen] + [_axis_name(rule.metric, scale.log)]
    x = axis(
        None,
        tickvals=list(range(len(names))),
        ticktext=names,
        tickangle=0,
        tickfont={"color": INK},
        range=[-0.4, len(names) - 0.6],
        gridcolor="#7B8794",
        showline=False,
        fixedrange=True,
    )
    y = axis(None, range=[-0.05, 1.05], visible=False, fixedrange=True)
    layout: Spec = {
        "annotations": list(_tick_labels(ticks)),
        "margin": {"l": 4, "r": 4, "t": 12, "b": 44},
        "meta": {"narrowest": _AXIS_PIXELS * len(names)},
    }
    notes += scale.notes("trial", "Such a line ends at the edge.")
    caption = "A line for each trial, through its parameters to its score."
    return Chart("Parallel coordinates", caption, [panel(traces, x, y, 380, **layout)], notes)


def _chosen(study: Study, most: int) -> tuple[list[Parameter], list[Score], list[str]]:
    keys = [key for key in study.keys if not is_seed(key)]
    if not keys or len(study.standing) < 2:
        raise NothingToDraw(
            "There are no parameters to compare: that takes two scored trials whose configs differ in more "
            "than a seed."
        )
    notes = [f"Not drawn: {listed(keys[most:], 6)}."] if len(keys) > most else []
    standing = study.standing
    if unscored := len(study.trials) - len(standing):
        notes.append(f"Left out, with no score: {counted(unscored, 'trial')}.")
    if len(standing) > _MOST_TRIALS:
        stride = len(standing) // _MOST_TRIALS + 1
        standing = [
            score
            for place, score in enumerate(standing)
            if place < 100 or place % stride == 0 or score.trial is study.leaders[0]
        ]
        notes.append(f"Thinned: the best 100 trials are drawn, and one in {stride} of the rest.")
    chosen = [
        Parameter(key, [study.configs[s.trial].get(key) for s in standing], study.record.space.get(key, {}))
        for key in keys[:most]
    ]
    return chosen, standing, notes


def _axis_name(key: str, log: bool) -> str:
    text = shown(key, 200)
    head, _, leaf = text.rpartition("/") if len(text) > 18 else ("", "", text)
    parts = [f"{shown(head, 16)}/"] if head else []
    parts += [leaf[:18], leaf[18:], "(log)" if log else ""]
    return "<br>".join(label(part, 18) for part in parts if part)


def _tick_labels(ticks: list[list[tuple[float, str]]]) -> Iterator[Spec]:
    for x, marks in enumerate(ticks):
        for y, text in marks:
            style = {
                "showarrow": False,
                "bgcolor": "rgba(255,255,255,0.88)",
                "font": {"size": 11, "color": INK},
            }
            yield {"x": x, "y": y, "text": text or " ", **style}
