"""The interface of a searcher. Its public half is Ray Tune's, so that users' subclasses work unchanged."""

from __future__ import annotations

from typing import Any

from tunefork._core.search import Part, Search
from tunefork._errors import OptionError
from tunefork._space.tree import variables
from tunefork._values import Config, Row


class Searcher(Part):
    """Proposes configs and hears how they did. Override `suggest` and `on_trial_complete`."""

    FINISHED = "FINISHED"

    _metric: Any = None
    _mode: Any = None
    _listens = True
    """False spares the tuner from building results for a searcher that learns nothing from them."""
    _suggests_whole = False
    """True where a suggestion needs nothing more from the search space. A subclass does not inherit it."""

    def __init__(self, metric: str | list[str] | None = None, mode: str | list[str] | None = None) -> None:
        modes = mode if isinstance(mode, list) else [mode]
        if any(each not in (None, "min", "max", "obs") for each in modes):
            raise OptionError(f'{type(self).__name__} has mode={mode!r}. Use "min" or "max".')
        if metric and mode and len(metric if isinstance(metric, list) else [metric]) != len(modes):
            raise OptionError(
                f"{type(self).__name__} needs one mode for each metric, not {metric} and {mode}."
            )
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return self._metric

    @metric.setter
    def metric(self, metric: Any) -> None:
        self._metric = metric

    @property
    def mode(self) -> Any:
        return self._mode

    @mode.setter
    def mode(self, mode: Any) -> None:
        self._mode = mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        """Take the tuner's objective and search space. Return False to say that the space is not used."""
        return False

    def suggest(self, trial_id: str) -> Config | str | None:
        """A config, None to be asked again later, or `Searcher.FINISHED`.

        It is laid over the search space, whose constants and remaining domains fill in the rest.
        """
        raise NotImplementedError(f"{type(self).__name__} must define suggest(self, trial_id).")

    def on_trial_result(self, trial_id: str, result: Row) -> None:
        """A flat result of a trial that is still going. Not called for repeats."""

    def on_trial_complete(self, trial_id: str, result: Row | None = None, error: bool = False) -> None:
        """Called once for each suggestion, with the newest value of each metric: for repeats, their means.

        `result` is None where the trial failed or never reported.
        """

    def _start(self, search: Search) -> None:
        """Set up for a new run. Built-in searchers make their state here, so the object can be reused."""
        accepted = self.set_search_properties(search.metric, search.mode, search.space)
        overridden = type(self).set_search_properties is not Searcher.set_search_properties
        if overridden and accepted is False and variables(search.space):
            raise OptionError(
                f"{type(self).__name__} declined the search space in param_space, as it does when it has one "
                "of its own. Give the space in one place."
            )
        self._metric, self._mode = self._metric or search.metric, self._mode or search.mode

    def _total(self, num_samples: int) -> int:
        """How many suggestions `num_samples` stands for."""
        return num_samples

    def _replay(self, trial_id: str, config: Config) -> None:
        """Take in a recorded suggestion, in a resumed run. Its results follow through the usual hooks."""
        self.suggest(trial_id)
