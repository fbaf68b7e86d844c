"""Ray's import path for `ResultGrid`."""

from tunefork.tune._results import Result, ResultGrid

__all__ = ["Result", "ResultGrid"]
