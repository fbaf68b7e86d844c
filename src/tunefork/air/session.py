"""What a trainable calls, in the spelling of Ray 2.0 to 2.6."""

from __future__ import annotations

from tunefork._ray_paths import add_ray_paths
from tunefork.tune import (
    get_checkpoint,
    get_context,
    get_trial_dir,
    get_trial_id,
    get_trial_name,
    get_trial_resources,
    report,
)

__all__ = [
    "get_checkpoint",
    "get_experiment_name",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_trial_resources",
    "report",
]


def get_experiment_name() -> str | None:
    return get_context().get_experiment_name()


add_ray_paths(__name__)
