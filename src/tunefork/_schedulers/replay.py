"""Trains one model along a recorded schedule."""

from __future__ import annotations

from collections.abc import Sequence

from tunefork._core.decisions import Continue, Decision, Restart, Stop
from tunefork._core.scheduler import Scheduler
from tunefork._core.trial import Trial
from tunefork._errors import OptionError
from tunefork._values import Config, to_plain


class ScheduleFollower(Scheduler):
    """Restarts a trial from its own checkpoint wherever the schedule changes the config."""

    needs_metric = False

    def __init__(self, stretches: Sequence[tuple[int, Config]], last_step: int | None) -> None:
        """Each stretch is its first step and its config."""
        super().__init__()
        self._stretches, self._last_step = list(stretches), last_step

    def start(self) -> None:
        if self.search.planned != 1:
            raise OptionError(
                "A replay trains one model. Set num_samples=1, and leave grids and repeats out."
            )
        self._place = 0

    def first_config(self, config: Config, index: int) -> Config:
        return _laid_over(config, self._stretches[0][1])

    def on_result(self, trial: Trial, step: float, score: float) -> Decision:
        return self.on_unscored(trial, step)

    def on_unscored(self, trial: Trial, step: float) -> Decision:
        if self._last_step is not None and trial.step >= self._last_step:
            return Stop("the schedule ends here", early=False)
        place = max(place for place, (first, _) in enumerate(self._stretches) if first <= trial.step + 1)
        if place == self._place:
            return Continue()
        if not trial.can_pause:
            self.search.warn(
                "replay",
                f"The schedule changes the config after step {self._stretches[place][0] - 1}, but the trial saved "
                "no checkpoint there. The change waits for the next one, so this replay is not exact.",
                trial,
            )
            return Continue()
        self._place = place
        return Restart(_laid_over(trial.config, self._stretches[place][1]))


def _laid_over(own: Config, recorded: Config) -> Config:
    """A recorded config is JSON. Where it only shows the script's own value, such as a class, keep that."""
    merged = dict(own)
    for key, value in recorded.items():
        mine = own.get(key)
        if isinstance(mine, dict) and isinstance(value, dict):
            merged[key] = _laid_over(mine, value)
        elif key not in own or not _shows(value, mine):
            merged[key] = tuple(value) if isinstance(mine, tuple) and isinstance(value, list) else value
    return merged


def _shows(recorded: object, mine: object) -> bool:
    shown = to_plain(mine, stable=True)
    return type(shown) is type(recorded) and shown == to_plain(recorded, stable=True)
