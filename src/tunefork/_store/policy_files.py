"""PBT's logs in Ray Tune's shape. Ours hold what really happened, and no dead ancestry.

A line is [recipient tag, donor tag, recipient step, donor step, donor config, new config].
"""

from __future__ import annotations

import json
from itertools import pairwise
from pathlib import Path

from tunefork._core.state import State, Takeover
from tunefork._core.trial import Trial
from tunefork._store import files
from tunefork._store.journal_record import stretches_of
from tunefork._store.ledger import Ledger
from tunefork._values import to_plain

_GLOBAL = "pbt_global.txt"


class PolicyFiles:
    def __init__(self, folder: Path, state: State, ledger: Ledger) -> None:
        self._folder, self._state, self._ledger = folder, state, ledger
        self._logged = 0
        self._behind: dict[str, Trial] = {}
        self._left_at: dict[tuple[str, int], int] = {}

    def on_first_result(self, trial: Trial) -> None:
        """An attempt's first result is what changes the weights behind a trial's last row."""
        if trial.era and self._state.takeovers:
            self._behind[trial.trial_id] = trial

    def flush(self) -> None:
        new = self._state.takeovers[self._logged :]
        if new:
            write = files.append if self._logged else files.replace
            write(self._folder / _GLOBAL, b"".join(map(self._takeover_line, new)))
            self._logged += len(new)
        while self._behind:
            self._write_policy(self._behind.popitem()[1])

    def _takeover_line(self, taken: Takeover) -> bytes:
        donor, step = taken.checkpoint.attempt, taken.checkpoint.clock.step
        self._left_at[taken.trial.trial_id, step] = taken.step
        return _line(taken.trial.tag, donor.trial.tag, taken.step, step, donor.config, taken.config)

    def _write_policy(self, trial: Trial) -> None:
        place = self._ledger.last_place(trial)
        trials = self._state.trials
        lines = []
        for before, after in pairwise(stretches_of(*place) if place else []):
            assert before.trial_id and after.trial_id and before.last_step
            left_at = self._left_at.get((after.trial_id, before.last_step), before.last_step)
            tags = trials[after.trial_id].tag, trials[before.trial_id].tag
            lines.append(_line(*tags, left_at, before.last_step, before.config, after.config))
        path = self._folder / f"pbt_policy_{trial.trial_id}.txt"
        if lines:
            files.replace(path, b"".join(lines))
        else:
            files.remove(path)


def _line(*fields: object) -> bytes:
    return json.dumps(to_plain(fields)).encode() + b"\n"
