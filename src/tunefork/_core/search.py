"""What schedulers and searchers know of the search they serve."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tunefork._core.events import Mode, Remarked
from tunefork._core.state import State
from tunefork._core.trial import Trial
from tunefork._errors import OptionError
from tunefork._values import Config

_Self = TypeVar("_Self", bound="Part")


@dataclass(eq=False)
class Search:
    space: Config
    metric: str | None
    mode: Mode | None
    seed: int
    num_samples: int
    state: State
    planned: float = math.inf
    """How many trials there will be, as far as is known."""
    warnings: list[Remarked] = field(default_factory=list)

    @property
    def unborn(self) -> float:
        """How many trials are still to be created."""
        return max(self.planned - len(self.state.trials), 0)

    @property
    def crowded(self) -> bool:
        """Whether any trial is waiting for a slot."""
        return bool(self.state.pending or self.state.paused or self.unborn)

    def warn(self, kind: str, text: str, trial: Trial | None = None) -> None:
        """Tell the user, and record it. The same text is said once."""
        self.warnings.append(Remarked(kind, text, trial.trial_id if trial else None))


class Part:
    """A scheduler, searcher or stopper. It remembers its arguments: a built-in one is stored as just those."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls: type[_Self], *args: Any, **kwargs: Any) -> _Self:
        part = super().__new__(cls)
        part._arguments = (args, kwargs)
        return part


def checked_mode(mode: object, owner: str) -> Mode | None:
    if mode is None:
        return None
    if mode == "min":
        return "min"
    if mode == "max":
        return "max"
    raise OptionError(f'{owner} has mode={mode!r}. Use "min" or "max".')
