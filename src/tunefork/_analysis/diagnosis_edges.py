"""Finds a best value at the edge of its range, where the scores also say that further out is better."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from tunefork._analysis.arrangements import differing_keys, flat_config, is_seed
from tunefork._analysis.findings import Finding
from tunefork._analysis.scores import Rule, Score
from tunefork._analysis.stats import mean, t_quantile
from tunefork._analysis.wording import shown
from tunefork._store.record import RunRecord
from tunefork._values import finite, is_number

# Zero turns these off, and there is nothing below it to try.
_OFF_AT_ZERO = re.compile(r"drop|decay|smooth|momentum|noise|warmup|reg|l[12]", re.IGNORECASE)
_AT_EDGE = 0.03
_NEAR_EDGE = 0.15


def edge_findings(record: RunRecord, scores: Sequence[Score], rule: Rule) -> Iterator[Finding]:
    if record.exploits():
        return
    configs = [flat_config(score.trial) for score in scores]
    keys = [key for key in differing_keys(configs) if not is_seed(key)]
    for key in keys:
        tried = [
            (float(config[key]), rule.cost(score.value), score.trial.trial_id)
            for config, score in zip(configs, scores, strict=True)
            if is_number(config.get(key)) and finite(config[key]) is not None
        ]
        values, costs = [one[0] for one in tried], [one[1] for one in tried]
        domain = record.space.get(key, {})
        if len(set(values)) < 3 or domain.get("kind") == "normal":
            continue
        value, cost, trial_id = min(tried, key=lambda one: one[1])
        if cost > min(rule.cost(score.value) for score in scores):
            continue
        bounded = domain.get("kind") in ("float", "int")
        offered = [other for other in domain.get("values", ()) if is_number(other)] or values
        lower, upper = (domain["lower"], domain["upper"]) if bounded else (min(offered), max(offered))
        share = _share(value, lower, upper, domain)
        side, distance = (1, 1 - share) if share > 0.5 else (-1, share)
        further = len({other for other in values if (other - value) * side > 0})
        tied = any(other_cost == cost and other != value for other, other_cost, _ in tried)
        if tied or (side < 0 and lower == 0 and _OFF_AT_ZERO.search(key)):
            continue
        if bounded and domain["kind"] == "float":
            at_edge = distance <= _AT_EDGE or (distance <= _NEAR_EDGE and further <= 1)
        else:
            at_edge = distance == 0 or (bounded and distance <= _NEAR_EDGE and not further)
        trend = _trend(values, costs) == -side
        # A few random draws can fall in order by chance. A grid repeats its values, or varies nothing else.
        is_grid = not bounded and (len(keys) == 1 or len(set(values)) * 2 <= len(values))
        if at_edge and (trend or (is_grid and _steady_gain(values, costs, side))):
            edge, way = ("upper", "above") if side > 0 else ("lower", "below")
            yield Finding(
                "edge-of-range",
                "fault" if bounded else "hint",
                f"The best trial's {key}, {shown(value)}, is at the {edge} edge of "
                f"{'its range' if domain else 'the range tried'}, {shown(lower)} to {shown(upper)}.",
                f"{rule.metric} improves toward that edge across the trials, so the best {key} may lie "
                "beyond it.",
                f"Search again with values of {key} {way} {shown(upper if side > 0 else lower)}, if it can "
                "have them.",
                (trial_id,),
            )


def _share(value: float, lower: float, upper: float, domain: dict[str, Any]) -> float:
    if domain.get("log") and min(value, lower) > 0:
        value, lower, upper = math.log(value), math.log(lower), math.log(upper)
    return (value - lower) / (upper - lower) if upper > lower else 0.5


def _trend(values: list[float], costs: list[float]) -> int:
    """The sign of Spearman's correlation where it is significant at 1%, and otherwise 0."""
    count = len(values)
    first, second = _centred_ranks(values), _centred_ranks(costs)
    spread = math.hypot(*first) * math.hypot(*second)
    if count < 6 or not spread:
        return 0
    rho = math.fsum(a * b for a, b in zip(first, second, strict=True)) / spread
    t = t_quantile(0.995, count - 2)
    return int(math.copysign(1, rho)) if abs(rho) > t / math.sqrt(count - 2 + t * t) else 0


def _centred_ranks(values: list[float]) -> list[float]:
    order = sorted(values)
    return [(bisect_left(order, value) + bisect_right(order, value) - len(order)) / 2 for value in values]


def _steady_gain(values: list[float], costs: list[float], side: int) -> bool:
    """Whether each step along a grid toward that side improves the mean."""
    by_value: dict[float, list[float]] = {}
    for value, cost in zip(values, costs, strict=True):
        by_value.setdefault(value * side, []).append(cost)
    return all(mean(by_value[inner]) > mean(by_value[outer]) for inner, outer in pairwise(sorted(by_value)))
