"""What to show of a run whose folder doesn't record its objective."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tunefork._analysis.scores import BARE_METRIC

_LOW = re.compile(r"loss|err(or)?|r?mse|mae|mape|nll|perplexity|ppl|wer|cer|cost|regret")
_HIGH = re.compile(r"acc(uracy)?|reward|return|score|f1|auc|auroc|iou|miou|dice|bleu|precision|recall|r2")
_HELD_OUT = re.compile(r"val|valid|validation|eval|dev")
_EPISODES = re.compile(r"(.*/)?episode_(reward|return)_mean")
_COUNTER = re.compile(r"epochs?|steps?|iter(ation)?s?|time(steps)?|episodes|lr|seed")


def likely_mode(metric: str) -> str | None:
    """None where the name doesn't tell, or tells both ways."""
    words = _words(metric.rpartition("/")[2])
    for part in (words, _words(metric)):
        low, high = any(map(_LOW.fullmatch, part)), any(map(_HIGH.fullmatch, part))
        if {"neg", "negative"} & set(part):
            return None
        if low != high:
            return "min" if low else "max"
    return None


def by_likelihood(names: Sequence[str]) -> list[str]:
    """The likeliest objective first."""

    def unlikeliness(name: str) -> tuple[object, ...]:
        words = _words(name)
        return (
            name != BARE_METRIC,
            not _EPISODES.fullmatch(name),
            likely_mode(name) is None,
            not any(map(_HELD_OUT.fullmatch, words)),
            "train" in words,
            any(map(_COUNTER.fullmatch, words)),
            name.count("/"),
            "loss" not in words,
        )

    return sorted(names, key=unlikeliness)


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
