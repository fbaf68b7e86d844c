"""Decides which models a monitor watches, and so which logged names count for it."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tunefork._check.configs import Config
from tunefork._check.logs import is_silent, logged_by, logged_from_outside, rate_names
from tunefork._check.monitors import Monitor
from tunefork._check.names import ANY
from tunefork._check.program import Program, Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Instance, Outside, Value, Values, elements
from tunefork._check.syntax import Function, call_of, class_of, is_decorated, last_name, method_of

# Packages that build an object named elsewhere, or a network that a model wraps.
_BUILDERS = ("hydra", "omegaconf", "torchvision", "timm", "transformers", "optuna_integration")


@dataclass(frozen=True)
class _Fit:
    source: Source
    models: Values
    callbacks: Values


@dataclass(frozen=True)
class Watched:
    models: list[ast.ClassDef]
    logged: set[str]


_UNRESOLVED = Watched([], {ANY})


class Models:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.resolver = Resolver(program)
        self._resolvers: dict[ast.ClassDef, Resolver] = {}
        self._own: dict[ast.ClassDef, set[str]] = {}
        self._outside: dict[Source, set[str]] = {}

    def of_monitor(self, monitor: Monitor) -> list[tuple[tuple[str, ...], Watched]]:
        """Each group of names that the monitor asks for, with what it is held against."""
        source = source_of(monitor.maker)
        cls = class_of(monitor.maker)
        if cls and any(map(self._is_model, self.resolver.heirs(cls))):
            return self._in_model(monitor, cls)
        groups = monitor.wanted(self.resolver)
        if not groups:
            return []
        fits = [
            fit
            for fit in self._fits
            if len(groups) == 1
            and any(isinstance(c, Outside) and c.call is monitor.maker for c in fit.callbacks)
        ] or [fit for fit in self._fits if fit.source is source]
        models = [model for fit in fits for model in fit.models]
        if any(map(self._is_foreign, (*models, *(c for fit in fits for c in fit.callbacks)))):
            return []
        classes = self._classes(models)
        if not models or len(classes) < len(models):
            local = [each for each in source.index.classes if self._is_model(each)]
            if not local or self._is_imported(source):
                return [(group, self._whole_project) for group in groups]
            classes += [each for each in self._all if each in local or each.name in source.text]
        watched = self._watched(classes, {source, *(fit.source for fit in fits)})
        return [(group, watched) for group in groups]

    def of_config(self, config: Config) -> Watched:
        if any(self._is_foreign(value) for value in self._named(config, "callback")):
            return _UNRESOLVED
        models = self._named(config, "model")
        if any(map(self._is_foreign, models)):
            return _UNRESOLVED
        classes = [cls for cls in self._classes(models) if self._is_model(cls)]
        return self._watched(classes, set()) if classes else self._whole_project

    def _in_model(self, monitor: Monitor, cls: ast.ClassDef) -> list[tuple[tuple[str, ...], Watched]]:
        """A base class's monitor is at fault only if none of the models that inherit it logs the name."""
        method = method_of(monitor.maker)
        askers: dict[tuple[str, ...], list[ast.ClassDef]] = {}
        for heir in self.resolver.heirs(cls):
            resolver = self._resolver(heir)
            family = resolver.ancestors(heir)
            if (
                method
                and method not in resolver.definitions(family, method.name)
                and not resolver.callers(method)
            ):
                continue
            for group in monitor.wanted(resolver):
                askers.setdefault(group, []).append(heir)
        found = []
        for group, heirs in askers.items():
            fits = [fit for fit in self._fits if set(self._classes(fit.models)) & set(heirs)]
            if any(map(self._is_complete, heirs)) and not any(
                self._is_foreign(callback) for fit in fits for callback in fit.callbacks
            ):
                found.append((group, self._watched(heirs, {fit.source for fit in fits})))
        return found

    def _watched(self, models: list[ast.ClassDef], involved: set[Source]) -> Watched:
        models = list(dict.fromkeys(models))
        if not any(map(self._is_model, models)):
            return _UNRESOLVED
        logged: set[str] = set()
        homes = {source_of(base) for model in models for base in self.resolver.ancestors(model)}
        for model in models:
            if model not in self._own:
                self._own[model] = logged_by(self._resolver(model), model)
            logged |= self._own[model]
        for source in homes:
            logged.update(rate_names(self.resolver, source))
        other_scripts = {fit.source for fit in self._fits} - involved - homes if involved else set()
        for source in list(self.program.sources.values()):
            if source not in other_scripts or self._is_imported(source):
                if source not in self._outside:
                    self._outside[source] = logged_from_outside(self.resolver, source)
                logged |= self._outside[source]
        if any(".log" in source.unparsed for source in involved):
            return _UNRESOLVED
        return Watched(models, logged)

    @cached_property
    def _whole_project(self) -> Watched:
        """For a monitor that nothing ties to one model."""
        models = self._all
        used = [value for fit in self._fits for value in (*fit.models, *fit.callbacks)]
        for config in self.program.configs.values():
            used += self._named(config, "model") + self._named(config, "callback")
        unread = any("self.log" in source.unparsed for source in self.program.sources.values())
        if unread or any(map(self._is_foreign, used)) or not any(map(self._is_complete, models)):
            return _UNRESOLVED
        return self._watched(models, set())

    @cached_property
    def _all(self) -> list[ast.ClassDef]:
        hints = ("LightningModule", "training_step", "validation_step")
        sources = dict.fromkeys(source for hint in hints for source in self.program.containing(hint))
        models = [cls for source in sources for cls in source.index.classes if self._is_model(cls)]
        return list(dict.fromkeys(heir for model in models for heir in self.resolver.heirs(model)))

    @cached_property
    def _fits(self) -> list[_Fit]:
        resolver = self.resolver
        fits = []
        for node in self.program.mentions("fit"):
            call = call_of(node)
            if not call or not isinstance(node, ast.Attribute):
                continue
            trainers = [
                t for t in resolver.value(node.value, {}) if isinstance(t, Outside) and t.name == "Trainer"
            ]
            if trainers or "trainer" in last_name(node.value).lower():
                lists = [
                    v
                    for t in trainers
                    if t.call
                    for v in resolver.argument(t.call, "callbacks", None, t.frame or {})
                ]
                callbacks = [
                    c for v in lists for c in ([v] if isinstance(v, Outside | Instance) else elements([v]))
                ]
                fits.append(
                    _Fit(source_of(call), resolver.argument(call, "model", 0, {}) or [ANY], callbacks)
                )
        for call in filter(None, map(call_of, self.program.mentions("LightningCLI"))):
            models = resolver.argument(call, "model_class", 0, {})
            heirs: Values = [heir for cls in self._classes(models) for heir in resolver.heirs(cls)]
            fits.append(_Fit(source_of(call), [*models, *heirs] or [ANY], []))
        return fits

    def _named(self, config: Config, role: str) -> Values:
        values: Values = []
        for dotted in config.classes(role):
            module, _, name = dotted.rpartition(".")
            if module and module != "__main__":
                values += self.resolver.attribute(self.resolver.module(config.path, module), name)
            else:
                found = [c for s in self.program.containing(name) for c in s.index.classes if c.name == name]
                values += found or ([Outside(f".{name}")] if role == "model" else [])
        return values

    def _classes(self, values: Iterable[Value]) -> list[ast.ClassDef]:
        classes = (value.of if isinstance(value, Instance) else value for value in values)
        return [cls for cls in classes if isinstance(cls, ast.ClassDef)]

    def _resolver(self, model: ast.ClassDef) -> Resolver:
        if model not in self._resolvers:
            self._resolvers[model] = Resolver(self.program, model)
        return self._resolvers[model]

    def _is_model(self, cls: ast.ClassDef) -> bool:
        family = self.resolver.ancestors(cls)
        return any(
            isinstance(base, Outside) and base.name == "LightningModule"
            for base in self.resolver.lineage(cls)
        ) or any(self.resolver.definitions(family, hook) for hook in ("training_step", "validation_step"))

    def _is_complete(self, cls: ast.ClassDef) -> bool:
        """Whether the class is meant for use as it is. The heirs of any other may be out of sight."""
        family = self.resolver.ancestors(cls)
        names = {node.name for base in family for node in base.body if isinstance(node, Function)}
        methods = [node for name in names for node in self.resolver.definitions(family, name)]
        if any(isinstance(node, Function) and is_decorated(node, "abstractmethod") for node in methods):
            return False
        return bool(names & {"training_step", "validation_step"})

    def _is_foreign(self, value: Value) -> bool:
        """Whether this is a model or a callback that may log from code that is not read."""
        for cls in self._classes([value]):
            return any(
                self._is_foreign(base) for base in self.resolver.lineage(cls) if isinstance(base, Outside)
            )
        return (
            isinstance(value, Outside)
            and not is_silent(value)
            and value.package not in _BUILDERS
            and not hasattr(builtins, value.dotted)
        )

    def _is_imported(self, source: Source) -> bool:
        stem = source.path.stem
        forms = (f"{stem} import", f"import {stem}")
        return stem == "__init__" or any(
            s is not source for form in forms for s in self.program.containing(form)
        )
