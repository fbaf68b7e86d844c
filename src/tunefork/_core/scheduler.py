"""The interface of a scheduler: values in, decisions out."""

from __future__ import annotations

from collections.abc import Mapping

from tunefork._core.decisions import Continue, Decision
from tunefork._core.events import Mode
from tunefork._core.search import Part, Search, checked_mode
from tunefork._core.trial import Trial
from tunefork._values import Config


class Scheduler(Part):
    """Decides, after each result, whether a trial goes on. Override `on_result`; the rest is optional.

    A resumed run rebuilds a scheduler by showing it the recorded results again and ignoring its answers,
    so its state must follow from what it is shown. Steps that are redone after a crash are not shown twice.
    """

    metric: str | None = None
    """Defaults to the tuner's, as does `mode`."""
    mode: Mode | None = None
    time_attr: str = "training_iteration"
    needs_metric = True
    requires_attrs = False
    """Whether to stop the search, rather than warn, when `time_attr` is never reported."""
    search: Search

    def __init__(
        self, time_attr: str = "training_iteration", metric: str | None = None, mode: str | None = None
    ) -> None:
        self.time_attr, self.metric = time_attr, metric
        self.mode = checked_mode(mode, type(self).__name__)

    def start(self) -> None:
        """Set up for a new run; `self.search` is there by now. State made here lets the object be reused."""

    def on_result(self, trial: Trial, step: float, score: float) -> Decision:
        """`step` is the result's `time_attr`. A higher `score` is better: under mode "min" it is the metric
        negated. It is NaN where the metric is not finite.
        """
        return Continue()

    def on_unscored(self, trial: Trial, step: float) -> Decision:
        """A result without the metric."""
        return Continue()

    def on_free_slot(self, can_add: bool) -> Mapping[str, Decision]:
        """Decide about paused trials, by id, before the slot goes to a new trial. Change no state here.

        `can_add` is False when no new trial can be had. By default the longest paused then resumes.
        """
        waiting = None if can_add else next(iter(self.search.state.paused), None)
        return {waiting: Continue()} if waiting else {}

    def on_decision(self, trial: Trial, decision: Decision) -> None:
        """A decision other than a running trial's Continue was recorded, by this scheduler or the tuner."""

    def on_trial_added(self, trial: Trial) -> None:
        """A trial was created."""

    def on_trial_ended(self, trial: Trial) -> None:
        """A trial finished, was stopped or failed."""

    def first_config(self, config: Config, index: int) -> Config:
        """The config that trial number `index` starts with, given the searcher's. Change no state here."""
        return config

    def replay_result(self, trial: Trial, step: float, score: float) -> None:
        """Take in a recorded result. Override it where deciding costs much more than remembering."""
        self.on_result(trial, step, score)
