"""Schedulers and searchers by Ray Tune's short names."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tunefork._errors import OptionError, did_you_mean, listed

_SCHEDULERS = {
    "fifo": "schedulers.FIFOScheduler",
    "asha": "schedulers.ASHAScheduler",
    "async_hyperband": "schedulers.ASHAScheduler",
    "asynchyperband": "schedulers.ASHAScheduler",
    "hyperband": "schedulers.HyperBandScheduler",
    "median_stopping_rule": "schedulers.MedianStoppingRule",
    "medianstopping": "schedulers.MedianStoppingRule",
    "pbt": "schedulers.PopulationBasedTraining",
    "pbt_replay": "schedulers.PopulationBasedTrainingReplay",
    "pb2": "schedulers.pb2.PB2",
}
_SEARCHERS = {
    "random": "search.BasicVariantGenerator",
    "variant_generator": "search.BasicVariantGenerator",
    "optuna": "search.optuna.OptunaSearch",
}


def create_scheduler(scheduler: str, **kwargs: Any) -> Any:
    """`create_scheduler("pbt", ...)` is `PopulationBasedTraining(...)`."""
    return _created("scheduler", _SCHEDULERS, scheduler, kwargs)


def create_searcher(search_alg: str, **kwargs: Any) -> Any:
    """`create_searcher("optuna", ...)` is `OptunaSearch(...)`."""
    return _created("searcher", _SEARCHERS, search_alg, kwargs)


def _created(kind: str, table: dict[str, str], name: str, options: dict[str, Any]) -> Any:
    if name.lower() not in table:
        raise OptionError(
            f"No {kind} is called {name!r}.{did_you_mean(name, table)} There are: {listed(table)}."
        )
    module, _, attribute = table[name.lower()].rpartition(".")
    return getattr(import_module(f"tunefork.tune.{module}"), attribute)(**options)
