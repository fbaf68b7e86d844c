"""One of Ray's experiments: its trial folders joined with its state files."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path

from tunefork._errors import FolderError
from tunefork._store.rayfolder.lines import Problems
from tunefork._store.rayfolder.state import State, read_state
from tunefork._store.rayfolder.trial import RayTrial
from tunefork._store.record import Exploit, Lineage, RunRecord

TRIAL_FILES = ("result.json", "progress.csv", "params.json")
_STATE_FILE = re.compile(r"experiment_state(-.*)?\.json")


class RayRun(RunRecord):
    def __init__(self, path: Path, trials: list[RayTrial], state: State, problems: Problems) -> None:
        super().__init__(path=path, source="ray", trials=trials, problems=problems.messages)
        self.metric = state.metric

    def lineage(self, trial_id: str, checkpoint: str | None = None) -> Lineage:
        raise NotImplementedError

    def exploits(self) -> list[Exploit]:
        return []


def is_trial_folder(folder: str | Path) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in TRIAL_FILES)


def is_state_file(name: str) -> bool:
    return _STATE_FILE.fullmatch(name) is not None


def read_experiment(folder: Path, names: list[str], trial_names: list[str]) -> RayRun:
    """`names` is everything in the folder, and `trial_names` the folders that hold a trial's files."""
    problems = Problems()
    state = read_state([folder / name for name in names if is_state_file(name)], problems)
    under_pbt = _under_pbt(names, state)
    by_folder = {trial.folder_name: trial for trial in state.trials.values()}
    present = sorted({*trial_names, *(name for name in names if name in by_folder)})
    trials = [
        RayTrial(folder / name, problems, state=by_folder.get(name), under_pbt=under_pbt) for name in present
    ]
    counts = Counter(trial.trial_id for trial in trials)
    for name, trial in zip(present, trials, strict=True):
        if trial.state is None and counts[trial.trial_id] > 1:
            trial.trial_id = name
        elif trial.state is None:
            trial.state = state.trials.get(trial.trial_id)
    for trial_id in sorted(state.latest - counts.keys()):
        recorded = state.trials[trial_id]
        if recorded.status == "TERMINATED":
            what = f"is missing, though the state file lists its trial {trial_id} as finished."
            problems.add(folder / (recorded.folder_name or trial_id), None, what)
        else:
            trials.append(RayTrial(None, problems, state=recorded))
    trials.sort(key=_launch_order)
    return RayRun(folder, trials, state, problems)


def read_trial(folder: Path, file: Path | None = None) -> RayRun:
    """One trial, from its folder or from one file in it. The experiment around it gives status and metric."""
    problems = Problems()
    in_place = file is None or file.name in TRIAL_FILES
    try:
        names = os.listdir(folder.parent) if in_place else []
    except OSError:
        names = []
    state = read_state([folder.parent / name for name in names if is_state_file(name)], problems)
    recorded = next((trial for trial in state.trials.values() if trial.folder_name == folder.name), None)
    trial = RayTrial(folder, problems, state=recorded, under_pbt=_under_pbt(names, state), file=file)
    if file and not trial.row_count():
        cause = " ".join(problems.messages[:3]) or f"{file} holds no results."
        raise FolderError(f"{cause} Give a progress.csv or result.json of Ray Tune, or its folder.")
    return RayRun(file or folder, [trial], state if recorded else State(), problems)


def _under_pbt(names: list[str], state: State) -> bool:
    return any(name == "pbt_global.txt" or name.startswith("pbt_policy_") for name in names) or any(
        "@perturbed" in str(trial.experiment_tag) for trial in state.trials.values()
    )


def _launch_order(trial: RayTrial) -> tuple[str, int, str]:
    """A searcher's ids are random, but its tags count up."""
    launch, _, number = trial.trial_id.partition("_")
    if number.isdecimal() and number.isascii():
        return launch, int(number), ""
    index = re.match(r"[0-9]{1,9}", trial.tag or "")
    return "", int(index[0]) if index else 0, trial.trial_id
