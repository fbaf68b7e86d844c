"""What the search had found, against the compute that it had spent."""

from __future__ import annotations

from collections.abc import Iterable

from tunefork._analysis.scores import Rule
from tunefork._values import finite
from tunefork._views.figures.chart import SOFT_INK, WINNER, Chart, axis, line, panel
from tunefork._views.figures.kept import CLOCK, SECONDS
from tunefork._views.figures.lines import MOST_EACH
from tunefork._views.figures.marks import score_marks
from tunefork._views.figures.scales import score_scale
from tunefork._views.figures.study import Study


def best_so_far(study: Study) -> Chart:
    rule = study.required_rule()
    results = []
    for number, trial in enumerate(study.trials):
        clock = 0.0
        columns = zip(trial.column(CLOCK), trial.column(SECONDS), study.values(trial), strict=True)
        for position, (stamp, seconds, value) in enumerate(columns):
            clock = max(clock, finite(stamp) or 0)
            results.append((clock, number, position, max(finite(seconds) or 0, 0), value))
    results.sort()
    total = sum(result[3] for result in results)
    unit, title = _unit(total)
    numbers = {trial.trial_id: number for number, trial in enumerate(study.trials)}
    scored = {(numbers[score.trial.trial_id], score.position): score for score in study.standing}
    spent = 0.0
    every, finals = [], []
    for _, number, position, seconds, value in results:
        spent += seconds / unit if total else 1
        if value is not None:
            every.append((spent, value))
        if score := scored.get((number, position)):
            finals.append((spent, score))
    by_score = _records(((at, score.value) for at, score in finals), rule, spent)
    by_value = _records(every, rule, spent)
    notes = []
    if len(by_value) > MOST_EACH:
        by_value = [*by_value[: -2 : len(by_value) // MOST_EACH + 1], *by_value[-2:]]
        notes.append(f"Thinned: the dotted line is drawn through {len(by_value):,} points.")
    shown = [[score.value] for score in study.standing]
    shown[0].append(by_value[-1][1])
    if study.is_pbt or len(study.standing) < 3:
        # Here the scores all come at the end, and the way there is the story.
        shown = [[*one, by_value[0][1]] for one in shown]
    scale = score_scale(shown, rule.mode)
    traces = [
        line("best value at any step", *_split(by_value), SOFT_INK, 1.2, shape="hv", dash="dot"),
        line("best score", *_split(by_score), WINNER, 2.2, shape="hv"),
        *score_marks(study, finals, scale),
    ]
    if by_value == by_score:
        del traces[0]
    caption = "Each dot is a trial's score, placed at the compute that all trials had used by then."
    notes += scale.notes("trial", "A triangle at the edge marks each.")
    x = axis(title, rangemode="tozero")
    return Chart("Best so far", caption, [panel(traces, x, scale.axis(rule.metric))], notes)


def _unit(seconds: float) -> tuple[int, str]:
    if not seconds:
        return 1, "results reported by all trials"
    size, name = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 300 else (1, "seconds")
    return size, f"{name} of training, all trials together"


def _records(points: Iterable[tuple[float, float]], rule: Rule, end: float) -> list[tuple[float, float]]:
    records: list[tuple[float, float]] = []
    for at, value in points:
        if not records or rule.cost(value) < rule.cost(records[-1][1]):
            records.append((at, value))
    return [*records, (end, records[-1][1])]


def _split(points: list[tuple[float, float]]) -> tuple[list[float], list[float]]:
    return [x for x, _ in points], [y for _, y in points]
