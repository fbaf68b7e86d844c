"""Regret curves of one tuner over tasks and seeds, with an optional cache on disk."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from quality.tasks import Floats, Task

Tuner = Callable[[Task, int], list[float]]


def regrets(tuner: Tuner, tasks: list[Task], seeds: int, cache: Path | None = None) -> Floats:
    """An array of task × seed × epoch."""
    return np.array([[_regret(tuner, task, run, cache) for run in range(seeds)] for task in tasks])


def _regret(tuner: Tuner, task: Task, run: int, cache: Path | None) -> Floats:
    if cache is None:
        return task.regret(tuner(task, task.seed(run)))
    path = cache / f"{task.name}-{run}.npy"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npy")
        np.save(partial, tuner(task, task.seed(run)))
        partial.replace(path)
    return task.regret(np.load(path).tolist())
