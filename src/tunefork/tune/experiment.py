"""The trial that callbacks are given, for annotations and for its status names."""

from tunefork._ray_paths import add_ray_paths
from tunefork.tune._callbacks import LiveTrial as Trial

__all__ = ["Trial"]

add_ray_paths(__name__)
