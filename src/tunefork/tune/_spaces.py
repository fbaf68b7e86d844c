"""Ray Tune's functions for writing a search space. A log range is the same in every `base`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tunefork._space.domains import Categorical, Float, Function, Integer, Normal, listed_values
from tunefork._space.tree import GRID


def uniform(lower: float, upper: float) -> Float:
    """A float from `lower` to `upper`."""
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """A multiple of `q` from `lower` to `upper`."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """A float from `lower` to `upper`, with each order of magnitude as likely as the next."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    """`loguniform`, rounded to a multiple of `q`."""
    return Float(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """A normally distributed float."""
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """`randn`, rounded to a multiple of `q`."""
    return Normal(mean, sd, q)


def randint(lower: int, upper: int) -> Integer:
    """An integer from `lower` up to, but not including, `upper`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """A multiple of `q` from `lower` to `upper`, which is included unless `q` is 1."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    """`randint`, with each order of magnitude as likely as the next."""
    return Integer(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Integer:
    """`qrandint`, with each order of magnitude as likely as the next."""
    return Integer(lower, upper, log=True, q=q)


def choice(categories: Iterable[Any]) -> Categorical:
    """One of `categories`, which may hold search spaces of their own."""
    return Categorical(categories)


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Every one of `values`, in every combination with the other grids."""
    return {GRID: listed_values(GRID, values)}


def sample_from(func: Callable[..., Any]) -> Function:
    """What `func` returns. It may take the config, to make this value depend on others."""
    return Function(func)
