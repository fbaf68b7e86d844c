"""Trials as dots at their scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tunefork._analysis.scores import Score
from tunefork._views.figures.chart import BLUE, MUTED, WINNER, Spec, dots, label
from tunefork._views.figures.scales import Scale
from tunefork._views.figures.study import Study


def score_marks(
    study: Study, points: Sequence[tuple[float, Score]], scale: Scale, key: str | None = None
) -> Iterator[Spec]:
    """Scores beyond the scale sit at its edge. The hover text has the true value, and that of `key`."""
    crowded = len(points) > 200
    styles: dict[str, Spec] = {
        "ended early": {"color": MUTED, "size": 4 if crowded else 6, "opacity": 0.8},
        "trial": {"color": BLUE, "size": 4 if crowded else 7, "opacity": 0.7},
        "best trial": {"color": WINNER, "size": 12, "line": {"color": "#FFFFFF", "width": 1.5}},
    }
    groups: dict[str, list[tuple[float, Score]]] = {name: [] for name in styles}
    for x, score in points:
        kind = "ended early" if score.trial in study.cut_short else "trial"
        groups["best trial" if score.trial is study.leaders[0] else kind].append((x, score))
    for name, group in groups.items():
        ys = [scale.pinned(score.value) for _, score in group]
        inside = "diamond" if name == "best trial" else "circle"
        symbols = [
            inside if y == score.value else "triangle-up" if y < score.value else "triangle-down"
            for y, (_, score) in zip(ys, group, strict=True)
        ]
        texts = [
            f"{label(score.trial.trial_id)}<br>{label(study.metric)} = {score.value:.6g}"
            + (f"<br>{label(key)} = {label(study.configs[score.trial].get(key))}" if key else "")
            for _, score in group
        ]
        sizes = [styles[name]["size"] if symbol == inside else 11 for symbol in symbols]
        style = styles[name] | {"symbol": inside}
        if set(symbols) - {inside}:
            style |= {"symbol": symbols, "size": sizes}
        yield dots(name, [x for x, _ in group], ys, texts, **style)
