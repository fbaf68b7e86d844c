"""What can go wrong with a population."""

from __future__ import annotations

from collections.abc import Iterator

from tunefork._analysis.ancestry import shared_steps
from tunefork._analysis.findings import Finding
from tunefork._analysis.wording import counted
from tunefork._store.record import Remark, RunRecord

_SMALLEST_POPULATION = 3


def pbt_findings(record: RunRecord) -> Iterator[Finding]:
    done = len(record.exploits())
    if skipped := [remark for remark in record.remarks if remark.kind == "exploit-skipped"]:
        yield Finding(
            "exploit-skipped",
            "fault" if len(skipped) >= done else "hint",
            f"PBT skipped {counted(len(skipped), 'exploit')}, and made {done:,}.",
            skipped[0].text,
            "Report a checkpoint at least once in each perturbation_interval, so that there are weights to "
            "copy.",
            _ids(skipped),
        )
    if ignored := [remark for remark in record.remarks if remark.kind == "checkpoint-ignored"]:
        yield Finding(
            "checkpoint-ignored",
            "fault",
            "The trainable ignored the checkpoint it was given, and so started again from nothing.",
            ignored[0].text,
            "At the start of the trainable, load the weights and the step from tune.get_checkpoint().",
            _ids(ignored),
        )
    if done:
        yield from _collapse(record)


def _collapse(record: RunRecord) -> Iterator[Finding]:
    members = [trial.trial_id for trial in record.trials if trial.status != "ERROR" and trial.row_count()]
    lineages = [record.lineage(trial_id).stretches for trial_id in members]
    if len(members) < _SMALLEST_POPULATION or not all(lineages):
        return
    trunk = min(shared_steps(lineages[0], other) for other in lineages[1:])
    if trunk:
        length = max(lineage[-1].last_step or trunk for lineage in lineages)
        yield Finding(
            "population-collapsed",
            # Any population comes down to one founder in time. It hurts when little of the training differs.
            "fault" if trunk * 2 > length else "hint",
            f"The population has collapsed to one ancestor: all {len(members)} trials descend from "
            f"{lineages[0][0].trial_id}, and their weights were the same up to step {trunk} of {length}.",
            "Exploits replaced every other line of descent, which favours configs that do well early.",
            "For more variety, use more trials, a longer perturbation_interval or burn_in_period, or a "
            "smaller quantile_fraction.",
            tuple(members),
        )


def _ids(remarks: list[Remark]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(remark.trial_id for remark in remarks if remark.trial_id))
