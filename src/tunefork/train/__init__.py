"""The names that Ray Tune scripts took from `ray.train`. Each is the same object as in `tunefork.tune`."""

from tunefork._ray_paths import add_ray_paths
from tunefork.tune import (
    Checkpoint,
    CheckpointConfig,
    FailureConfig,
    Result,
    RunConfig,
    SyncConfig,
    get_checkpoint,
    get_context,
    report,
)

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "SyncConfig",
    "get_checkpoint",
    "get_context",
    "report",
]

add_ray_paths(__name__)
