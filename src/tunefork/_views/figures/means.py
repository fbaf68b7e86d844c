"""The mean curve of each arrangement, with its interval and its n."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby

from tunefork._analysis.curves import Curve
from tunefork._analysis.stats import Summary
from tunefork._analysis.wording import counted, settings
from tunefork._views.figures.chart import (
    BLUE,
    MUTED,
    PALETTE,
    Chart,
    NothingToDraw,
    Spec,
    axis,
    dots,
    label,
    line,
    panel,
)
from tunefork._views.figures.learning import step_axis
from tunefork._views.figures.lines import allowance, bundle, path_of
from tunefork._views.figures.scales import Scale, score_scale
from tunefork._views.figures.study import Study

_MOST_POINTS = 500
_DASHES = ("solid", "solid", "dash", "dash", "dot", "dot")


def mean_curves(study: Study) -> Chart:
    if not study.has_values:
        study.required_rule()
    if not study.has_repeats:
        raise NothingToDraw(
            "No config has independent repeats, so there is nothing to average. Search with "
            "TuneConfig(repeats=3), or pool trials with by= or ignore=."
        )
    assert study.metric
    ordered = [(curve, points) for curve in _ordered(study) if (points := _points(curve, study.metric))]
    if len({x for _, points in ordered for x, _ in points}) == 1:
        return _one_step(study, [(curve, points[0][1]) for curve, points in ordered])
    front, rest = ordered[: len(PALETTE)], ordered[len(PALETTE) :]
    scale = score_scale([[s.mean for _, s in points] for _, points in ordered], study.mode)
    scale = _with_room(scale, [summary for _, points in front for _, summary in points])
    most = allowance([len(points) for _, points in rest])
    paths = [
        path_of(label(_name(curve), 80), [x for x, _ in points], [s.mean for _, s in points], most)
        for curve, points in rest
    ]
    traces = list(bundle(f"{len(rest):,} more", paths, MUTED, 0.5))
    counts = []
    for place, (curve, points) in reversed(list(enumerate(front))):
        if len(points) > _MOST_POINTS:
            points = [*points[: -1 : len(points) // _MOST_POINTS + 1], points[-1]]
        ns = sorted({summary.n for _, summary in points})
        name = f"{place + 1}. {label(_name(curve), 38)} (n={ns[0]}{f'–{ns[-1]}' if ns[1:] else ''})"
        xs, style = [x for x, _ in points], {"legendgroup": str(place), "legendrank": place + 1}
        traces += [band | style for band in _bands(points, PALETTE[place], scale)]
        mean = line(name, xs, [s.mean for _, s in points], PALETTE[place], 2.2, dash=_DASHES[place])
        mean |= {
            "text": [_told(summary) for _, summary in points],
            "hovertemplate": "%{fullData.name}<br>step %{x}: %{text}<extra></extra>",
        }
        traces.append(mean | style | (_whiskers(points[0][1]) if len(points) == 1 else {}))
        n = line(name, xs, [s.n for _, s in points], PALETTE[place], 1.6, shape="vh", dash=_DASHES[place])
        counts.append(n)
    panels = [panel(traces, step_axis(study), scale.axis(study.metric), 400)]
    if any(len(set(trace["y"])) > 1 for trace in counts):
        top = max(max(trace["y"]) for trace in counts)
        y = axis("n", range=[0, top * 1.15], dtick=math.ceil(top / 3))
        panels.append(panel(counts, step_axis(study), y, 140, showlegend=False))
    notes = [*study.means.notes, *filter(None, [study.means.survivors])]
    notes += scale.notes("arrangement", "Double-click to see everything.")
    if rest:
        notes.append(f"Only the first {len(front)} of {counted(len(ordered), 'arrangement')} have a band.")
    if any(len(p) > _MOST_POINTS for _, p in front) or any(len(p) > most for _, p in rest):
        notes.append("Thinned: long curves are drawn through fewer points.")
    caption = "The mean over the repeats of each arrangement, in a band that is its 95% interval."
    return Chart("Mean curves", caption, panels, notes)


def _one_step(study: Study, means: list[tuple[Curve, Summary]]) -> Chart:
    """With one result from each trial there are no curves, so the means stand side by side."""
    summaries = [summary for _, summary in means]
    scale = score_scale([[summary.mean] for summary in summaries], study.mode)
    texts = [f"{label(_name(curve), 80)}<br>{_told(summary)}" for curve, summary in means]
    trace = dots("mean", range(1, len(means) + 1), [scale.pinned(s.mean) for s in summaries], texts)
    halves = [s.ci_high - s.mean if _has_interval(s) else 0 for s in summaries]
    trace["error_y"] = {"array": halves, "color": BLUE, "thickness": 1.2, "width": 3}
    x = axis("arrangement, best first" if study.rule else "arrangement", dtick=len(means) // 12 + 1)
    y = _with_room(scale, summaries).axis(study.metric)
    notes = study.means.notes + scale.notes("arrangement", "Such a mean sits at the edge.")
    caption = "The mean over the repeats of each arrangement, with its 95% interval."
    return Chart("Means over repeats", caption, [panel([trace], x, y, 300, showlegend=False)], notes)


def _ordered(study: Study) -> list[Curve]:
    places = study.ranking.places if study.rule else ()
    ranks = {trial_id: rank for rank, place in enumerate(places) for trial_id in place.trial_ids}
    return sorted(
        study.means.curves,
        key=lambda curve: min(ranks.get(trial.trial_id, len(ranks)) for trial in curve.arrangement.trials),
    )


def _points(curve: Curve, metric: str) -> list[tuple[float, Summary]]:
    return [(x, summary) for x, summary in zip(curve.xs, curve.summaries(metric), strict=True) if summary.n]


def _name(curve: Curve) -> str:
    config = curve.arrangement.config
    short = {key: float(f"{value:.3g}") if type(value) is float else value for key, value in config.items()}
    return settings(short) or "all trials"


def _has_interval(summary: Summary) -> bool:
    return math.isfinite(summary.ci_low) and math.isfinite(summary.ci_high)


def _told(summary: Summary) -> str:
    interval = f" ({summary.ci_low:.4g} to {summary.ci_high:.4g})" if _has_interval(summary) else ""
    return f"{summary.mean:.6g}{interval}, n={summary.n}"


def _with_room(scale: Scale, summaries: list[Summary]) -> Scale:
    """Widened for the bands, but only so far: two repeats give intervals that dwarf the curves."""
    ends = [end for one in summaries if _has_interval(one) for end in (one.ci_low, one.ci_high)]
    room = (scale.high - scale.low) * 0.25 or math.inf
    floor, ceiling = (scale.low / 2, scale.high * 2) if scale.log else (scale.low - room, scale.high + room)
    low, high = max(min([scale.low, *ends]), floor), min(max([scale.high, *ends]), ceiling)
    return Scale(low, high, scale.log, scale.beyond)


def _bands(points: list[tuple[float, Summary]], colour: str, scale: Scale) -> Iterator[Spec]:
    xs: list[float | None] = []
    ys: list[float | None] = []
    floor = scale.low / 100 if scale.log else -math.inf
    for known, group in groupby(points, key=lambda point: _has_interval(point[1])):
        if known:
            run = list(group)
            xs += [*(x for x, _ in run + run[::-1]), None]
            ys += [*(s.ci_high for _, s in run), *(max(s.ci_low, floor) for _, s in run[::-1]), None]
    red, green, blue = bytes.fromhex(colour[1:])
    yield {
        "x": xs,
        "y": ys,
        "mode": "lines",
        "line": {"width": 0},
        "fill": "toself",
        "fillcolor": f"rgba({red},{green},{blue},0.13)",
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _whiskers(summary: Summary) -> Spec:
    bars = {"error_y": {"array": [summary.ci_high - summary.mean]}} if _has_interval(summary) else {}
    return {"mode": "markers", "marker": {"size": 8}, **bars}
