"""What the guard raises and warns with, and how a warning reaches the user."""

from __future__ import annotations

import warnings

from tunefork._errors import TuneError
from tunefork._worker import session


class MonitorError(TuneError, RuntimeError):
    """Something monitors a name that is not logged."""

    __module__ = "tunefork.lightning"


class MonitorWarning(UserWarning):
    """A monitor or a learning-rate scheduler probably doesn't do what was meant."""

    __module__ = "tunefork.lightning"


def warn(text: str) -> None:
    """Warn in this process or, inside a trial, through the driver, which shows it once for all trials."""
    if (trial := session.current()) is None:
        warnings.warn(text, MonitorWarning, stacklevel=2)
    else:
        trial.notify(f"{text} ({MonitorWarning.__name__})", kind="monitor")
