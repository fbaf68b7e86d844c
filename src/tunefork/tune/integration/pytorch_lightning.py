"""The Lightning callbacks, under Ray's module path."""

from tunefork.lightning import TuneReportCallback, TuneReportCheckpointCallback

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]
