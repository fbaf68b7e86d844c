"""Many trials' lines in few traces and few points, which is what keeps a browser quick."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from tunefork._values import finite
from tunefork._views.figures.chart import Spec, line

_POINTS = 30_000
_FEWEST_EACH = 8
MOST_EACH = 2_000
# One path of all lines is slow to paint, and a trace for each is slow to lay out.
_TRACES = 40


class Path(NamedTuple):
    name: str
    """Through `label`."""
    xs: Sequence[float | None]
    ys: Sequence[float | None]


def path_of(
    name: str, steps: Sequence[float], values: Sequence[Any], most: int = MOST_EACH, exploited: bool = False
) -> Path:
    """A row without the value is bridged. NaN breaks the line, as does a jump in the steps after an exploit."""
    strides = sorted(after - before for before, after in pairwise(steps)) if exploited else []
    longest = 1.5 * strides[len(strides) // 2] if strides else math.inf
    points = []
    stretch, previous = 0, None
    for step, value in zip(steps, values, strict=True):
        if previous is not None and step != previous and not 0 < step - previous <= longest:
            stretch += 1
        previous = step
        if (number := finite(value)) is not None:
            points.append((stretch, step, number))
        elif value is not None:
            stretch += 1
    if len(points) > most:
        # Curves bend most at the start, so the points are closer there.
        spare = len(points) - most
        points = [points[place + spare * place**2 // (most - 1) ** 2] for place in range(most)]
    xs: list[float | None] = []
    ys: list[float | None] = []
    for _, group in groupby(points, key=itemgetter(0)):
        run = list(group)
        xs += [*(point[1] for point in run), None]
        ys += [*(point[2] for point in run), None]
    return Path(name, xs[:-1], ys[:-1])


def allowance(lengths: Sequence[int]) -> int:
    """The most points a line may have for all to fit. Short lines leave their share to the long."""
    left = _POINTS
    for done, length in enumerate(sorted(lengths)):
        share = left // (len(lengths) - done)
        if length > share:
            return min(max(share, _FEWEST_EACH), MOST_EACH)
        left -= length
    return MOST_EACH


def single(path: Path, colour: str, width: float = 2, **style: Any) -> Spec:
    trace = line(path.name, path.xs, path.ys, colour, width, **style)
    return trace | {"mode": "lines+markers", "marker": {"size": 5}} if _is_dots(path) else trace


def bundle(name: str, paths: Sequence[Path], colour: str, opacity: float, **style: Any) -> Iterator[Spec]:
    """Lines of one colour, with one entry in the legend."""
    paths = [path for path in paths if path.xs]
    size = len(paths) // _TRACES + 1
    groups = [[path for path in paths if _is_dots(path) == lone] for lone in (False, True)]
    chunks = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
    for number, chunk in enumerate(chunks):
        xs = [x for path in chunk for x in (*path.xs, None)]
        ys = [y if y is None else float(f"{y:.6g}") for path in chunk for y in (*path.ys, None)]
        trace = line(name, xs, ys, colour, 1.2, **style) | {
            "text": [path.name for path in chunk for _ in range(len(path.xs) + 1)],
            "hovertemplate": "%{text}<br>%{y} at %{x}<extra></extra>",
            "opacity": opacity,
            "legendgroup": name,
            "showlegend": number == 0,
            "legendrank": 2000,
        }
        yield trace | {"mode": "lines+markers", "marker": {"size": 4}} if _is_dots(chunk[0]) else trace


def _is_dots(path: Path) -> bool:
    """Lines of one point each are invisible."""
    return len(path.ys) == 2 * path.ys.count(None) + 1
