"""What every figure is made of: its parts, its colours, and text that Plotly won't interpret."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tunefork._analysis.wording import shown
from tunefork._errors import TuneError

Spec: TypeAlias = dict[str, Any]

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
WINNER = "#D55E00"
BLUE = "#0072B2"
PALETTE = (WINNER, BLUE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MUTED = "#A9B0B8"
INK = "#1F2933"
SOFT_INK = "#56616D"
GRID = "#ECEFF2"
FONT = "system-ui, -apple-system, Segoe UI, Roboto, Liberation Sans, sans-serif"


class NothingToDraw(TuneError, ValueError):
    """The run lacks what a figure shows."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    panels: list[Spec]
    """Each is a Plotly figure with one pair of axes."""
    notes: list[str] = field(default_factory=list)
    """What was thinned, clipped or left out."""
    tiled: bool = False
    """Whether the panels are small and stand side by side."""


def label(value: object, longest: int = 40) -> str:
    """Plotly reads tags and entities in every string, and LaTeX between dollar signs."""
    return html.escape(shown(value, longest), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def axis(title: str | None, **settings: Any) -> Spec:
    return {
        "title": {"text": label(_ending(title), 60) if title else "", "standoff": 8},
        "type": "linear",
        "gridcolor": GRID,
        "linecolor": "#C9CFD6",
        "zeroline": False,
        "automargin": True,
        "exponentformat": "e",
        "minexponent": 4,
        "hoverformat": ".6~g",
        **settings,
    }


def _ending(name: str) -> str:
    """A long nested name is known by its last parts."""
    while len(name) > 32 and "/" in (rest := name.removeprefix("…/")):
        name = "…/" + rest.partition("/")[2]
    return name


def panel(traces: Sequence[Spec], x: Spec, y: Spec, height: int = 360, **layout: Any) -> Spec:
    return {
        "data": [{"type": "scatter", **trace} for trace in traces if trace["x"]],
        "layout": {
            "xaxis": x,
            "yaxis": y,
            "height": height,
            "margin": {"l": 56, "r": 12, "t": 12, "b": 44},
            "font": {"family": FONT, "size": 12, "color": SOFT_INK},
            "paper_bgcolor": "#FFFFFF",
            "plot_bgcolor": "#FFFFFF",
            "hovermode": "closest",
            "hoverlabel": {"bgcolor": "#FFFFFF", "align": "left", "font": {"family": FONT, "color": INK}},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            **layout,
        },
    }


def line(
    name: str, xs: Sequence[Any], ys: Sequence[Any], colour: str, width: float = 2, **style: Any
) -> Spec:
    """A trace. `name` must have been through `label`; `style` goes to the line."""
    return {
        "name": name,
        "x": list(xs),
        "y": list(ys),
        "mode": "lines",
        "line": {"color": colour, "width": width, **style},
        "hovertemplate": "%{fullData.name}<br>%{y} at %{x}<extra></extra>",
    }


def dots(name: str, xs: Sequence[Any], ys: Sequence[Any], texts: Sequence[str], **marker: Any) -> Spec:
    return {
        "name": name,
        "x": list(xs),
        "y": list(ys),
        "mode": "markers",
        "marker": {"size": 7, "color": BLUE, **marker},
        "text": list(texts),
        "hovertemplate": "%{text}<extra></extra>",
        "cliponaxis": False,
    }
