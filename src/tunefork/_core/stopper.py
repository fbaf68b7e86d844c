"""The interface of a stopping rule, as in Ray Tune."""

from __future__ import annotations

from tunefork._core.search import Part, Search
from tunefork._values import Row


class Stopper(Part):
    """Ends one trial from `__call__`, or the whole search from `stop_all`."""

    def __call__(self, trial_id: str, result: Row) -> bool:
        """Whether the trial that reported `result` should stop."""
        return False

    def stop_all(self) -> bool:
        """Whether the whole search should stop."""
        return False

    def _join_search(self, search: Search) -> list[str]:
        """Forget any earlier run, and give the metrics that it reads. A resumed run shows it every result again."""
        return []
