"""Optuna as a searcher. It needs the `optuna` extra."""

from tunefork._ray_paths import add_ray_paths
from tunefork._searchers.optuna import OptunaSearch

__all__ = ["OptunaSearch"]

add_ray_paths(__name__)
