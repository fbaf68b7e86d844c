"""The top of the page: the winner, by which rule, and how sure that is."""

from __future__ import annotations

from dataclasses import dataclass

from tunefork._analysis.arrangements import is_seed
from tunefork._analysis.scores import SCOPES
from tunefork._analysis.wording import settings, shown, strict_json
from tunefork._values import finite, flatten, is_number, to_plain
from tunefork._views.figures.study import Study

_KEYS_SHOWN = 12


@dataclass(frozen=True)
class Answer:
    metric: str
    value: str
    rule: str
    facts: dict[str, str]
    config: dict[str, str]
    whole_config: str
    sureness: list[str]


def answer_of(study: Study) -> Answer:
    best = study.best
    rule = f"Each trial's {'best ' if best.rule.scope == 'all' else ''}{SCOPES[best.rule.scope]}"
    better = "lower" if best.rule.mode == "min" else "higher"
    state = "" if best.status in ("TERMINATED", "UNKNOWN") else f" ({best.status.lower()})"
    where = f"{'up to' if 'avg' in best.rule.scope else 'at'} step {best.step}"
    facts = {"Trial": f"{best.trial_id}{state}, {where}"}
    value = best.value
    if best.repeats:
        value, rule = best.repeats.places[0].summary.mean, f"{rule}, averaged over repeats"
        facts = {
            "Repeats": str(best.repeats.places[0]),
            "Best of them": f"{best.trial_id}{state}, with {best.value:.6g} {where}",
        }
    if best.checkpoint:
        facts["Checkpoint"] = _inside(study, best.checkpoint)
    elif best.nearest_checkpoint:
        step, path = best.nearest_checkpoint
        facts["Checkpoint"] = f"none at this step; the nearest, from step {step}, is {_inside(study, path)}"
    setup = {key: item for key, item in (("seed", best.seed), ("threads", best.threads)) if item is not None}
    if setup:
        facts["Ran with"] = settings(setup)
    flat = flatten(to_plain(best.config))
    keys = [key for key in study.keys if key in flat and not (best.repeats and is_seed(key))]
    config = {key: shown(flat[key], 80) for key in (keys or list(flat))[:_KEYS_SHOWN]}
    return Answer(
        best.rule.metric,
        f"{value:.6g}",
        f"{rule}; {better} is better.",
        facts,
        config,
        strict_json(best.config),
        _sureness(study),
    )


def _inside(study: Study, path: str) -> str:
    return path.removeprefix(str(study.record.path)).lstrip("/\\")


def _sureness(study: Study) -> list[str]:
    best = study.best
    told = [best.repeats.verdict] if best.repeats else _by_means(study) if study.has_repeats else _once(study)
    winner = study.leaders[0]
    own = winner.column(best.rule.metric)
    last = next(value for value in reversed(own) if value is not None)
    if is_number(last) and finite(last) is None:
        told.append(f"This trial diverged: its {best.rule.metric} ended as {last}.")
    elif winner in study.cut_short:
        told.append("This trial ended early, so its score has less training behind it than others have.")
    if study.record.running:
        told.append("The run is still going, so the winner may change.")
    return told


def _by_means(study: Study) -> list[str]:
    first = study.ranking.places[0]
    if study.best.trial_id in first.trial_ids:
        lead = f"Its arrangement also leads, with {first}."
    else:
        lead = (
            f"This trial may have won by luck. Over repeats the winner is {settings(first.config)}: {first}."
        )
    return [lead, study.ranking.verdict]


def _once(study: Study) -> list[str]:
    if len(study.standing) < 2:
        return ["Only one trial has a score, so there is nothing to compare it with."]
    first, second = study.standing[:2]
    gap = abs(first.value - second.value)
    lead = f"It leads {second.trial.trial_id} ({second.value:.6g}) by {gap:.3g}."
    lead = lead if gap else f"It ties with {second.trial.trial_id}, and wins by coming first."
    if study.is_pbt:
        told = [lead, "Trials copied each other's weights, so they are not independent."]
        changed = len(study.schedule.segments) != 1
        return [*told, "The config above is only one stage of the winner's schedule."] if changed else told
    return [f"{lead} Each config ran once, so luck can't be ruled out: TuneConfig(repeats=3) would tell."]
