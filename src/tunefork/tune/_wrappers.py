"""Ray Tune's wrappers around a searcher. Here the engine limits and repeats, so they only carry settings."""

from __future__ import annotations

from tunefork._core.searcher import Searcher
from tunefork.tune._options import of_kind, whole


class ConcurrencyLimiter(Searcher):
    """Runs at most `max_concurrent` trials at once. With `batch`, all of them end before the next start."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        of_kind("The searcher", searcher, Searcher, "a Searcher")
        super().__init__(searcher.metric, searcher.mode)
        self.searcher, self.batch = searcher, batch
        self.max_concurrent = whole("max_concurrent", max_concurrent, 1)


class Repeater(Searcher):
    """Runs each config `repeat` times and tells `searcher` the mean. `num_samples` counts every run.

    With `set_index`, a run finds its number in `config["__trial_index__"]`.
    """

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        of_kind("The searcher", searcher, Searcher, "a Searcher")
        super().__init__(searcher.metric, searcher.mode)
        self.searcher, self.set_index = searcher, set_index
        self.repeat = whole("repeat", repeat, 1)
