"""Cuts a trial's rows into attempts: the runs of steps between one restart and the next."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tunefork._store.rayfolder.merge import STEP
from tunefork._values import Config, Row, finite


@dataclass(slots=True)
class Step:
    index: int
    """Its place among the trial's rows."""
    iteration: int
    clock: float | None
    """`time_total_s`, which travels with a checkpoint and so identifies the row that a restart began at."""
    saved: bool
    checkpoint: str | None
    timestamp: float | None


@dataclass(eq=False)
class Attempt:
    trial_id: str
    base_iteration: int
    """The iteration that it was restored to; 0 for a start from scratch."""
    base_clock: float | None
    saves_itself: bool
    """True for a function, which restarts from its last checkpoint; a class is saved on demand."""
    steps: list[Step] = field(default_factory=list)
    config: Config | None = None
    """From its rows, where any survive in `result.json`."""


def same_clock(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=1e-12, abs_tol=1e-9)


def split_attempts(trial_id: str, rows: list[Row]) -> list[Attempt]:
    attempts: list[Attempt] = []
    for index, row in enumerate(rows):
        iteration = finite(row.get(STEP))
        if iteration is None:
            continue
        since = finite(row.get("iterations_since_restore"))
        clock = finite(row.get("time_total_s"))
        base_iteration, base_clock = int(iteration - (since or 1)), _base_clock(row, since, clock)
        config = row["config"] if isinstance(row.get("config"), dict) else None
        last = attempts[-1] if attempts else None
        if last is None or iteration <= last.steps[-1].iteration or since == 1:
            restarted = True
        elif since is None:
            restarted = iteration != last.steps[-1].iteration + 1 or _jumped(base_clock, last.steps[-1].clock)
        else:
            restarted = base_iteration != last.base_iteration or _jumped(base_clock, last.base_clock)
        if last is None or restarted:
            last = Attempt(trial_id, base_iteration, base_clock, _is_function(row))
            attempts.append(last)
        if last.config is None:
            last.config = config
        name = row.get("checkpoint_dir_name")
        name = name if isinstance(name, str) and name else None
        saved = bool(name) or row.get("should_checkpoint") is True
        last.steps.append(Step(index, int(iteration), clock, saved, name, finite(row.get("timestamp"))))
    return attempts


def _base_clock(row: Row, since: float | None, clock: float | None) -> float | None:
    elapsed = finite(row.get("time_this_iter_s" if since in (None, 1) else "time_since_restore"))
    return None if clock is None or elapsed is None else clock - elapsed


def _jumped(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and abs(first - second) > 1e-6 * max(1.0, abs(first))


def _is_function(row: Row) -> bool:
    """Only a function's reports carry a checkpoint's name or, in older Rays, their time before "done"."""
    names = list(row)
    if "checkpoint_dir_name" in names:
        return True
    return "done" in names and "time_this_iter_s" in names[: names.index("done")]


def without_redone_steps(trial_id: str, rows: list[Row], *, under_pbt: bool) -> list[Row]:
    """Keep only the newest row of a step that a retry or a resume redid. An exploit redoes nothing."""
    steps = [finite(row.get(STEP)) for row in rows]
    if len(set(steps)) == len(steps):
        return rows
    attempts = split_attempts(trial_id, rows)
    dropped = set()
    newest: dict[int, int] = {}
    since_exploit: list[Attempt] = []
    for attempt in attempts:
        if since_exploit and _follows_exploit(attempt, since_exploit, under_pbt):
            newest, since_exploit = {}, []
        since_exploit.append(attempt)
        for step in attempt.steps:
            if step.iteration in newest:
                dropped.add(newest[step.iteration])
            newest[step.iteration] = step.index
    return [row for index, row in enumerate(rows) if index not in dropped]


def _follows_exploit(attempt: Attempt, earlier: list[Attempt], under_pbt: bool) -> bool:
    before = next((other.config for other in reversed(earlier) if other.config is not None), None)
    changed = before is not None and attempt.config is not None and not same_config(before, attempt.config)
    if attempt.base_clock is None:
        return changed
    own = [step.clock for other in earlier for step in other.steps] + [earlier[0].base_clock]
    foreign = all(clock is None or _jumped(attempt.base_clock, clock) for clock in own)
    return (changed or foreign) if under_pbt else (changed and foreign)


def same_config(first: object, second: object) -> bool:
    """Equal as far as logs can tell: NaN is NaN, and an object's address differs between processes."""
    if first == second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_config(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_config, first, second))
    if isinstance(first, str) and isinstance(second, str):
        return first.partition(" at 0x")[0] == second.partition(" at 0x")[0]
    return first != first and second != second


def narrowed(config: Config, like: Config) -> Config:
    """RLlib's rows hold its whole config with every default. Keep the keys that the user gave."""
    return {
        key: narrowed(config[key], model)
        if model and isinstance(model, dict) and isinstance(config[key], dict)
        else config[key]
        for key, model in like.items()
        if key in config
    }
