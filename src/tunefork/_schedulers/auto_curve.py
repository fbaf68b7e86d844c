"""Where a learning curve is heading. Higher scores are better."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass

# The usual forecast: each doubling of the steps gains less than the last, and the trend is not fully trusted.
_DECAY = 0.25
_TRUST = 0.7
# The optimistic one: this many times the recent gain, for every doubling that is left.
_OPTIMISM = 2.0


@dataclass(frozen=True, slots=True)
class Outlook:
    """A curve at one step: its best score so far, and what that was about half as many steps in."""

    step: float
    best: float
    earlier_step: float
    earlier_best: float

    @property
    def has_trend(self) -> bool:
        return 0 < self.earlier_step < self.step

    def likely(self, max_t: float, ceiling: float) -> float:
        """The score at `max_t` if the gap to `ceiling` goes on shrinking in proportion.

        A straight line would put a trial that falls from an absurd loss to a bad one ahead of all others.
        """
        gap, earlier_gap = ceiling - self.best, ceiling - self.earlier_best
        if not self.has_trend or gap <= 0:
            return self.best
        ahead = (1 - (self.step / max_t) ** _DECAY) / ((self.step / self.earlier_step) ** _DECAY - 1)
        return ceiling - gap * math.pow(gap / earlier_gap, _TRUST * ahead)

    def at_most(self, max_t: float) -> float:
        """A score that the trial is unlikely to pass by `max_t`."""
        if not self.has_trend:
            return math.inf
        ahead = math.log(max_t / self.step) / math.log(self.step / self.earlier_step)
        return self.best + _OPTIMISM * ahead * (self.best - self.earlier_best)

    def at_this_pace(self, max_t: float) -> float:
        """The score at `max_t` if the recent gain a step barely slows, as on a curve that has only begun."""
        if not self.has_trend:
            return math.inf
        pace = (self.best - self.earlier_best) / (self.step - self.earlier_step)
        return self.best + _TRUST * pace * (max_t - self.step)


class Curve:
    """The best score so far at each step of one trial."""

    def __init__(self) -> None:
        self._steps: list[float] = []
        self._bests: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._steps)

    @property
    def first(self) -> float:
        return self._bests[0]

    def add(self, step: float, score: float) -> float:
        """Gives how many steps the curve grew by."""
        last_step, best = (self._steps[-1], self._bests[-1]) if self else (0, score)
        self._steps.append(max(step, last_step))
        self._bests.append(max(score, best))
        return self._steps[-1] - last_step

    def outlook(self) -> Outlook:
        step = self._steps[-1]
        earlier = max(bisect_right(self._steps, step / 2) - 1, 0)
        return Outlook(step, self._bests[-1], self._steps[earlier], self._bests[earlier])
