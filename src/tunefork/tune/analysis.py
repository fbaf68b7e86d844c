"""Ray's import path for `ExperimentAnalysis`."""

from tunefork.tune._results import ExperimentAnalysis

__all__ = ["ExperimentAnalysis"]
