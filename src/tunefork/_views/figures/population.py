"""PBT: whose weights went where, and what trained the winner's."""

from __future__ import annotations

from typing import Any

from tunefork._analysis.arrangements import differing_keys
from tunefork._analysis.scores import STEP
from tunefork._analysis.wording import counted
from tunefork._errors import listed
from tunefork._values import flatten, to_plain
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
    line,
    panel,
)
from tunefork._views.figures.lines import path_of
from tunefork._views.figures.scales import Parameter
from tunefork._views.figures.study import Study

_MOST_PANELS = 12
_MOST_EXPLOITS = 2000
_MOST_NAMED = 50


def family_tree(study: Study) -> Chart:
    _require_pbt(study)
    lanes = {trial.trial_id: lane for lane, trial in enumerate(study.trials)}
    exploits = [e for e in study.record.exploits() if e.trial_id in lanes and e.donor_id in lanes]
    last = {trial.trial_id: max(trial.steps(), default=0) for trial in study.trials}
    unused = sum(e.donor_step >= last[e.trial_id] for e in exploits)
    exploits = [e for e in exploits if e.donor_step < last[e.trial_id]]
    notes = [f"Left out, since no result followed: {counted(unused, 'exploit')}."] if unused else []
    if len(exploits) > _MOST_EXPLOITS:
        stride = len(exploits) // _MOST_EXPLOITS + 1
        notes.append(f"Thinned: one in {stride} of the {len(exploits):,} exploits is drawn.")
        exploits = exploits[::stride]
    spans = [(lane, trial.steps()) for lane, trial in enumerate(study.trials) if trial.steps()]
    quiet = {"hoverinfo": "skip", "hovertemplate": None, "showlegend": False}
    xs = [x for _, steps in spans for x in (min(steps), max(steps), None)]
    traces = [line("trial", xs, [y for lane, _ in spans for y in (lane, lane, None)], MUTED, 1.5) | quiet]
    xs = [x for e in exploits for x in (e.donor_step, e.donor_step + 1, None)]
    ys = [y for e in exploits for y in (lanes[e.donor_id], lanes[e.trial_id], None)]
    traces.append(line("copy", xs, ys, BLUE, 1) | quiet | {"opacity": 0.45, "legendgroup": "copy"})
    caption = "A lane for each trial. A blue line carries one trial's weights to another, at the dot."
    if study.standing:
        segments = [segment for segment in study.schedule.segments if segment.trial_id in lanes]
        xs = [x for s in segments for x in (s.first_step, s.last_step or s.first_step)]
        ys = [lanes[s.trial_id] for s in segments if s.trial_id for _ in range(2)]
        traces.append(line("the winner's ancestry", xs, ys, WINNER, 4) | quiet | {"showlegend": True})
        caption += " The thick line follows the weights that won." if segments else ""
        notes += [] if segments else ["The winner's ancestry can't be told from the logs."]
    texts = [
        f"After its step {e.step}, {label(e.trial_id)}<br>took the weights of {label(e.donor_id)}"
        f"<br>from step {e.donor_step}"
        for e in exploits
    ]
    xs, ys = [e.donor_step + 1 for e in exploits], [lanes[e.trial_id] for e in exploits]
    traces.append(dots("took another's weights", xs, ys, texts, size=6) | {"legendgroup": "copy"})
    named = list(lanes)[:: len(lanes) // _MOST_NAMED + 1]
    y = axis(
        None,
        tickvals=[lanes[name] for name in named],
        ticktext=[label(name if len(name) <= 14 else "…" + name[-13:]) for name in named],
        range=[len(lanes) - 0.5, -0.5],
        showgrid=False,
    )
    height = min(110 + 28 * len(lanes), 900)
    return Chart("Family tree", caption, [panel(traces, axis("step"), y, height)], notes)


def schedule(study: Study) -> Chart:
    _require_pbt(study)
    segments = study.schedule.segments
    if not segments:
        raise NothingToDraw(f"The winner's schedule is not known. {' '.join(study.schedule.notes)}")
    winner = study.leaders[0]
    configs = [flatten(to_plain(segment.config)) for segment in segments]
    own = [flatten(to_plain(row.get("config") or winner.config)) for row in winner.nested_rows()]
    # RLlib fills in defaults, so its rows hold many keys that the trial was never given.
    moving = {*differing_keys(configs), *differing_keys(own), *study.keys}
    changed = [key for key in differing_keys([*configs, *own]) if key in moving and key in configs[0]]
    keys = changed or study.keys[:3]
    if not keys:
        raise NothingToDraw("No parameter changed in this run, so there is no schedule to draw.")
    panels: list[Spec] = []
    for key in keys[:_MOST_PANELS]:
        values: list[Any] = [config.get(key) for config in (*configs, *own)]
        parameter = Parameter(key, values, study.record.space.get(key, {}))
        places = [parameter.place(value) for value in values]
        xs = [x for s in segments for x in (s.first_step, s.last_step or s.first_step)]
        ys = [place for place in places[: len(configs)] for _ in range(2)]
        history = path_of("", winner.steps(), places[len(configs) :])
        traces = [
            line("trained the weights", xs, ys, WINNER, 3.5, shape="hv"),
            line("the trial's own history", history.xs, history.ys, BLUE, 1.6, shape="hv", dash="dot"),
        ]
        panels.append(panel(traces, axis(STEP), parameter.axis(), 240, showlegend=False))
    caption = (
        f"Solid: the configs that trained the final weights of {winner.trial_id}. Follow these to repeat the "
        "result. Dotted: the trial's own history, with what it threw away."
        if changed
        else f"{winner.trial_id} won with the config that it began with."
    )
    notes = list(study.schedule.notes)
    if len(keys) > _MOST_PANELS:
        notes.append(f"Not drawn: {listed(keys[_MOST_PANELS:], 6)}.")
    if not study.schedule.exact:
        notes.append("This schedule is inferred from Ray's logs.")
    return Chart("The winner's schedule", caption, panels, notes, tiled=True)


def _require_pbt(study: Study) -> None:
    if not study.is_pbt:
        raise NothingToDraw(
            "No trial took another's weights in this run. This figure is for PopulationBasedTraining and PB2."
        )
