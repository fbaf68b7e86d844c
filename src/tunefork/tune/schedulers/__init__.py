"""Schedulers: what stops, pauses and restarts trials. Subclass `Scheduler` to write your own."""

from tunefork._core.decisions import Continue, Pause, Restart, Stop
from tunefork._core.scheduler import Scheduler
from tunefork._ray_paths import add_ray_paths
from tunefork._schedulers.asha import ASHAScheduler
from tunefork._schedulers.auto import AutoScheduler
from tunefork._schedulers.fifo import FIFOScheduler
from tunefork._schedulers.hyperband import HyperBandScheduler
from tunefork._schedulers.median import MedianStoppingRule
from tunefork._schedulers.pbt import PopulationBasedTraining
from tunefork.tune.schedulers._replay import PopulationBasedTrainingReplay

AsyncHyperBandScheduler = ASHAScheduler
# For annotations. A subclass with the hooks of Ray's class is refused when the run starts.
TrialScheduler = Scheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "AutoScheduler",
    "Continue",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "Pause",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "Restart",
    "Scheduler",
    "Stop",
    "TrialScheduler",
]

add_ray_paths(__name__)
