"""Why a trial's schedule is what it is, told from the run's own exploits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from tunefork._analysis.arrangements import differing_keys
from tunefork._analysis.schedule import Schedule
from tunefork._analysis.wording import counted, shown
from tunefork._errors import listed
from tunefork._store.record import Exploit, RunRecord, Stretch, TrialRecord
from tunefork._values import Config, flatten, to_plain

_HANDOVERS_TOLD = 8


def schedule_of(record: RunRecord, trial: TrialRecord, checkpoint: str | None) -> Schedule:
    lineage = record.lineage(trial.trial_id, checkpoint)
    segments = lineage.stretches
    why: list[str] = []
    if segments and (exploits := record.exploits()):
        why += _handovers(segments, exploits)
        if checkpoint is None:
            why.append(_own_history(trial, segments, exploits))
        why += _relatives(record, trial, segments)
    elif len(segments) == 1 and len(record.trials) == 1:
        why.append(f"{trial.trial_id} took no other trial's weights, so one config trained these throughout.")
    elif len(segments) == 1:
        why.append(
            "No weights were copied between trials in this run, so one config trained these throughout."
        )
    return Schedule(trial.trial_id, lineage.exact, segments, checkpoint, tuple(why), lineage.notes)


def shared_steps(first: Sequence[Stretch], second: Sequence[Stretch]) -> int:
    """For how many steps two sets of weights were one and the same."""
    shared = 0
    for one, other in zip(first, second, strict=False):
        if (one.first_step, one.trial_id) != (other.first_step, other.trial_id) or _changes(
            one.config, other.config
        ):
            break
        shared = min(one.last_step or shared, other.last_step or shared)
        if one.last_step != other.last_step:
            break
    return shared


def _handovers(segments: Sequence[Stretch], exploits: Sequence[Exploit]) -> Iterator[str]:
    pairs = list(pairwise(segments))
    if len(pairs) > _HANDOVERS_TOLD:
        yield f"The weights changed hands or config {len(pairs)} times. The last {_HANDOVERS_TOLD} follow."
    for before, after in pairs[-_HANDOVERS_TOLD:]:
        changes = _changes(before.config, after.config)
        went_on = f"went on with {changes}" if changes else "went on with the same config"
        if before.trial_id == after.trial_id:
            yield f"From step {after.first_step}, {after.trial_id} {went_on}."
            continue
        fitting = [
            e for e in exploits if e.trial_id == after.trial_id and not _changes(e.config, after.config)
        ]
        exploit = min(fitting, key=lambda e: abs(e.donor_step - after.first_step + 1), default=None)
        when = f"After its step {exploit.step}, " if exploit else ""
        yield (
            f"{when}{after.trial_id} threw away its own weights, took those that {before.trial_id} had "
            f"trained to step {before.last_step}, and {went_on}."
        )


def _own_history(trial: TrialRecord, segments: Sequence[Stretch], exploits: Sequence[Exploit]) -> str:
    own = [exploit for exploit in exploits if exploit.trial_id == trial.trial_id]
    if all(segment.trial_id == trial.trial_id for segment in segments) and not own:
        return f"{trial.trial_id} never took another trial's weights, so its own history is its schedule."
    kept = sum(
        (segment.last_step or segment.first_step) - segment.first_step + 1
        for segment in segments
        if segment.trial_id == trial.trial_id
    )
    drops = listed(
        (f"for {exploit.donor_id}'s after step {exploit.step}" for exploit in own), _HANDOVERS_TOLD
    )
    dropped = f" It dropped its weights {drops}." if own else ""
    return (
        f"Of the {counted(trial.row_count(), 'step')} that {trial.trial_id} ran, these weights hold {kept:,}."
        f"{dropped} Use the table above, not the trial's own result.json, which also holds what was thrown "
        "away."
    )


def _relatives(record: RunRecord, trial: TrialRecord, segments: Sequence[Stretch]) -> Iterator[str]:
    if len(record.trials) == 1:
        yield "Only this trial was read. Give the experiment's folder to see who shares its ancestors."
        return
    by_steps: dict[int, list[str]] = {}
    unknown = 0
    for other in record.trials:
        if other is not trial and other.row_count():
            theirs = record.lineage(other.trial_id).stretches
            unknown += not theirs
            if steps := shared_steps(segments, theirs):
                by_steps.setdefault(steps, []).append(other.trial_id)
    for steps, ids in sorted(by_steps.items(), reverse=True):
        yield f"The final weights of {listed(ids, 8)} share these ancestors up to step {steps}."
    if unknown:
        yield f"The ancestry of {counted(unknown, 'other trial')} is not known."
    elif not by_steps:
        yield "No other trial's final weights share an ancestor with these."


def _changes(before: Config, after: Config) -> str:
    old, new = flatten(to_plain(before)), flatten(to_plain(after))
    keys = differing_keys([old, new])
    return listed((f"{key} {shown(old.get(key), 20)} -> {shown(new.get(key), 20)}" for key in keys), 6)
