"""Schedulers: what stops, pauses and restarts trials. Subclass `Scheduler` to write your own."""

from tunefork._core.decisions import Continue, Pause, Restart, Stop
from tunefork._core.scheduler import Scheduler
from tunefork._schedulers.asha import ASHAScheduler
from tunefork._schedulers.auto import AutoScheduler
from tunefork._schedulers.fifo import FIFOScheduler
from tunefork._schedulers.pbt import PopulationBasedTraining
from tunefork.tune.schedulers._replay import PopulationBasedTrainingReplay

AsyncHyperBandScheduler = ASHAScheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "AutoScheduler",
    "Continue",
    "FIFOScheduler",
    "Pause",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "Restart",
    "Scheduler",
    "Stop",
]
