"""Finds where a project fits a model, and with which callbacks."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork._check.names import ANY
from tunefork._check.program import Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Instance, Outside, Values, classes_in, elements
from tunefork._check.syntax import call_of, last_name

_MAY_TRAIN = re.compile(r"trainer|lightning|callback", re.I)


@dataclass(frozen=True)
class Fit:
    source: Source
    models: Values
    callbacks: Values

    def uses(self, maker: ast.AST) -> bool:
        """Whether one of the callbacks is made by this call."""
        return any(isinstance(each, Outside) and each.call is maker for each in self.callbacks)


def fits_in(resolver: Resolver) -> Iterator[Fit]:
    # Many other things are fitted too, and working out what they are would mean parsing most of a project.
    sources = [source for source in resolver.program.containing(".fit") if _MAY_TRAIN.search(source.text)]
    for node in (node for source in sources for node in source.index.mentions.get("fit", [])):
        if isinstance(node, ast.Attribute) and (call := call_of(node)):
            trainers = [
                t for t in resolver.value(node.value) if isinstance(t, Outside) and t.name == "Trainer"
            ]
            if trainers or "trainer" in last_name(node.value).lower():
                callbacks = [each for trainer in trainers for each in _callbacks(resolver, trainer)]
                yield Fit(source_of(call), resolver.argument(call, "model", 0, ()) or [ANY], callbacks)
    for call in filter(None, map(call_of, resolver.program.mentions("LightningCLI"))):
        models = resolver.argument(call, "model_class", 0, ())
        heirs = [heir for cls in classes_in(models) for heir in resolver.classes.heirs(cls)]
        yield Fit(source_of(call), [*models, *heirs] or [ANY], [])


def _callbacks(resolver: Resolver, trainer: Outside) -> Values:
    found: Values = []
    for value in resolver.argument(trainer.call, "callbacks", None, trainer.frame) if trainer.call else []:
        found += [value] if isinstance(value, Outside | Instance) else elements([value])
    return found
