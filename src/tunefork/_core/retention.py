"""Which checkpoints may go."""

from __future__ import annotations

import math

from tunefork._core.events import Mode
from tunefork._core.rules import Keep
from tunefork._core.trial import Saved, Trial
from tunefork._values import finite


class Retention:
    """Never gives up a checkpoint that a trial needs, nor the experiment's best.

    "Best" has two readings, and both are kept: the best score of any checkpoint, and the last checkpoint
    of the trial that ended best.
    """

    def __init__(self, keep: Keep, metric: str | None, mode: Mode | None) -> None:
        self._keep = keep
        self._objective = (metric, mode) if metric and mode else (keep.score, keep.mode)
        self._live: dict[Saved, int] = {}
        """Each with its place in the order of saving."""
        self._count = 0
        self._crowded: dict[str, Trial] = {}
        self._best: Saved | None = None
        self._best_final: Saved | None = None
        self._best_final_score = -math.inf
        self.active = bool(keep.per_trial or keep.total)

    def on_saved(self, saved: Saved) -> None:
        self._count += 1
        self._live[saved] = self._count
        trial = saved.attempt.trial
        self._crowded[trial.trial_id] = trial
        best = _score(self._best, *self._objective) if self._best else -math.inf
        if _score(saved, *self._objective) > best:
            self._best = saved

    def on_deleted(self, saved: Saved) -> None:
        self._live.pop(saved, None)

    def on_trial_ended(self, trial: Trial) -> None:
        metric, mode = self._objective
        value = finite(trial.latest.get(metric or ""))
        if trial.checkpoints and value is not None:
            score = value if mode == "max" else -value
            if score > self._best_final_score:
                self._best_final, self._best_final_score = trial.checkpoints[-1], score

    def surplus(self) -> list[Saved]:
        keep = self._keep
        surplus: list[Saved] = []
        if keep.per_trial:
            for trial in list(self._crowded.values()):
                ranked = sorted(trial.checkpoints, key=lambda saved: self._rank(saved, keep.score, keep.mode))
                extra = [saved for saved in ranked[: -keep.per_trial] if saved is not trial.checkpoints[-1]]
                spare = [saved for saved in extra if self._is_spare(saved)]
                surplus += spare
                if len(spare) == len(extra):
                    del self._crowded[trial.trial_id]
        if keep.total and (excess := len(self._live) - len(surplus) - keep.total) > 0:
            by = (keep.score, keep.mode) if keep.score else self._objective
            spare = [saved for saved in self._live if self._is_spare(saved) and saved not in surplus]
            surplus += sorted(spare, key=lambda saved: self._rank(saved, *by))[:excess]
        return surplus

    def _is_spare(self, saved: Saved) -> bool:
        return not saved.users and saved is not self._best and saved is not self._best_final

    def _rank(self, saved: Saved, metric: str | None, mode: Mode) -> tuple[float, int]:
        return _score(saved, metric, mode), self._live[saved]


def _score(saved: Saved, metric: str | None, mode: Mode) -> float:
    counters = {"training_iteration": saved.clock.step, "time_total_s": saved.clock.seconds}
    value = finite(saved.metrics.get(metric, counters.get(metric))) if metric else None
    if value is None:
        return -math.inf
    return value if mode == "max" else -value
