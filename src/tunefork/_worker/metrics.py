"""Turns what a trainable reports into plain values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from tunefork._errors import MetricError
from tunefork._values import Row, to_plain

DEFAULT_METRIC = "_metric"

_PLAIN = frozenset({float, int, str, bool, type(None)})


def plain_metrics(metrics: object) -> Row:
    """A dict of metrics, or one number, which goes by the name DEFAULT_METRIC."""
    if isinstance(metrics, (dict, Mapping)):
        # The row's "config" is the trial's own.
        return {str(key): _plain(value) for key, value in metrics.items() if key != "config"}
    value = _plain(metrics)
    if isinstance(value, (int, float)):
        return {DEFAULT_METRIC: value}
    raise MetricError(
        f"A trial can report or return a dict of metrics or one number, not {type(metrics).__name__} "
        f"({metrics!r:.80}). Write it as {{'loss': value}}."
    )


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        # Tensors and arrays. One element is a number, whatever its shape.
        content = value.tolist()
        while isinstance(content, list) and len(content) == 1:
            content = content[0]
        if type(content) is not type(value):
            return _plain(content)
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "__float__") and not isinstance(value, (complex, type)):
        try:
            return float(value)
        except (TypeError, ValueError):
            pass
    return to_plain(value)
