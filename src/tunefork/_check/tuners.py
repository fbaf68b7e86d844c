"""Finds the metric that a tuner optimises, and the names that its trials report."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork._check.models import Models
from tunefork._check.monitors import TUNE_CALLBACKS
from tunefork._check.names import ANY
from tunefork._check.program import Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Frame, Items, Outside, Table, Values, elements, given, texts
from tunefork._check.syntax import Function, call_of, function_of, parent

# The argument that holds the trainable, for each way to start a search.
_LAUNCHERS = {"Tuner": "trainable", "run": "run_or_experiment"}
_WRAPPERS = ("with_parameters", "with_resources", "partial")
_NESTED = ("tune_config", "scheduler", "search_alg")


@dataclass(frozen=True)
class Objective:
    who: str
    node: ast.expr
    names: list[str]
    """The code may pick any one of these."""
    reported: set[str]


def objectives_in(models: Models, source: Source) -> Iterator[Objective]:
    """Each `metric=` of a search whose trials report through a Tune callback."""
    if "metric" not in source.text or "tune" not in source.text:
        return
    if not any(map(models.program.containing, TUNE_CALLBACKS)):
        return
    resolver = models.resolver
    for name, parameter in _LAUNCHERS.items():
        for call in filter(None, map(call_of, source.index.mentions.get(name, []))):
            if not all(map(_is_tune, resolver.value(call.func))):
                continue
            values = _unwrapped(resolver, resolver.argument(call, parameter, 0, (), given([ANY])))
            trainables = [value for value in values if isinstance(value, Function)]
            for who, node, names in _metrics(resolver, name, call, ()) if trainables == values else []:
                if source_of(node) is source and not any(ANY in each for each in names):
                    yield Objective(who, node, names, _reported(models, source, trainables))


def _is_tune(value: object) -> bool:
    return isinstance(value, Outside) and value.package in ("ray", "tunefork")


def _metrics(
    resolver: Resolver, who: str, call: ast.Call, frame: Frame, depth: int = 2
) -> Iterator[tuple[str, ast.expr, list[str]]]:
    for keyword in call.keywords:
        if keyword.arg == "metric":
            values = [value for value in resolver.value(keyword.value, frame) if value is not None]
            yield "tune.run" if who == "run" else who, keyword.value, texts(values)
        elif keyword.arg in _NESTED and depth:
            for value in resolver.value(keyword.value, frame):
                if isinstance(value, Outside) and value.call and _is_tune(value):
                    yield from _metrics(resolver, value.name, value.call, value.frame, depth - 1)


def _unwrapped(resolver: Resolver, values: Values) -> Values:
    for _ in _WRAPPERS:
        values = [
            inner
            for value in values
            for inner in (
                resolver.argument(value.call, "trainable", 0, value.frame, given([ANY]))
                if isinstance(value, Outside) and value.call and value.name in _WRAPPERS
                else [value]
            )
        ]
    return values


def _reported(models: Models, source: Source, trainables: list[Function]) -> set[str]:
    """Every key that the script, or code that it imports, may put in a result."""
    resolver = models.resolver
    sources = models.program.reached_from(source)
    callbacks = [node for s in sources for name in TUNE_CALLBACKS for node in s.index.mentions.get(name, [])]
    # A tuner's callback may add to a result, and a subclass of a Tune callback may report anything.
    if (
        not callbacks
        or any(s.problems or "on_trial_result" in s.text for s in sources)
        or any(isinstance(parent(node), ast.ClassDef) for node in callbacks)
    ):
        return {ANY}
    names: set[str] = set()
    for node in callbacks:
        call = call_of(node)
        for value in resolver.argument(call, "metrics", 0, (), given([None])) if call else [ANY]:
            keys = elements([value]) if isinstance(value, Items | Table) else [value] if value else []
            names.update(texts(keys) if keys else models.around(call or node).logged)
    rows: Values = []
    for node in (node for each in sources for node in each.index.mentions.get("report", [])):
        if (call := call_of(node)) and any(map(_is_tune, resolver.value(node))):
            rows.append(Table(tuple(resolver.merged(call, ()))))
            rows += resolver.argument(call, "metrics", None, ())
    for trainable in trainables:
        for inner in ast.walk(trainable):
            gives = isinstance(inner, ast.Return | ast.Yield | ast.YieldFrom) and inner.value
            if gives and function_of(inner) is trainable:
                rows += resolver.value(gives)
    if keys := elements(rows):
        # A nested result is flattened with slashes.
        names.update(key + tail for key in texts(keys) for tail in ("", f"/{ANY}"))
    return names
