"""What schedulers and searchers know of the search they serve."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tunefork._core.events import Mode, Remarked
from tunefork._core.state import State
from tunefork._core.trial import Trial
from tunefork._errors import OptionError, did_you_mean
from tunefork._values import Config

_Self = TypeVar("_Self", bound="Part")
_TAKES_ANY_KEYWORD = 0x08
"""`inspect.CO_VARKEYWORDS`, without the import."""
_OLDER_OPTIONS = {
    "reward_attr": ' Give that name as metric=, with mode="max".',
    "max_concurrent": " Use TuneConfig(max_concurrent_trials=...), or a ConcurrencyLimiter.",
}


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
    max_running: int | None = None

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
        _refuse_unknown(cls, kwargs)
        if cls.__module__.startswith("tunefork."):
            _refuse_non_numbers(cls, args, kwargs)
        part = super().__new__(cls)
        part._arguments = (args, kwargs)
        return part


def _refuse_unknown(kind: type[Part], options: dict[str, Any]) -> None:
    code = getattr(kind.__init__, "__code__", None)
    if code is None or code.co_flags & _TAKES_ANY_KEYWORD:
        return
    known = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    for name in options.keys() - known:
        hint = did_you_mean(name, known)
        hint = hint or (f" Its options are: {', '.join(known)}." if known else " It takes none.")
        raise OptionError(f"{kind.__name__} has no option {name!r}.{_OLDER_OPTIONS.get(name, hint)}")


def _refuse_non_numbers(kind: type[Part], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A value read from a YAML file or a command line is often still text."""
    declared = getattr(kind.__init__, "__annotations__", {})
    for name, value in {**dict(zip(declared, args, strict=False)), **kwargs}.items():
        if declared.get(name) in ("float", "int") and not isinstance(value, numbers.Real):
            raise OptionError(f"{kind.__name__} needs a number for {name}, not {value!r}.")


def checked_mode(mode: object, owner: str) -> Mode | None:
    if mode is None:
        return None
    if mode == "min":
        return "min"
    if mode == "max":
        return "max"
    raise OptionError(f'{owner} has mode={mode!r}. Use "min" or "max".')
