"""Decides which models a monitor watches, and so which logged names count for it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property

from tunefork._check.configs import Config
from tunefork._check.fits import Fit, fits_in
from tunefork._check.logs import is_foreign, logged_by, logged_from_outside, rate_names
from tunefork._check.monitors import Monitor
from tunefork._check.names import ANY, is_logged, is_misspelt
from tunefork._check.program import Program, Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Outside, Value, Values, classes_in
from tunefork._check.syntax import Function, class_of, is_decorated, is_unconditional

_STEPS = ("training_step", "validation_step")


@dataclass(frozen=True)
class Watched:
    models: list[ast.ClassDef]
    logged: set[str]


_UNRESOLVED = Watched([], {ANY})


class Models:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.resolver = Resolver(program)
        self.classes = self.resolver.classes
        self._resolvers: dict[ast.ClassDef, Resolver] = {}
        self._own: dict[ast.ClassDef, set[str]] = {}
        self._outside: dict[Source, set[str]] = {}

    def of_monitor(self, monitor: Monitor) -> list[tuple[tuple[str, ...], Watched]]:
        """Each group of names that the monitor asks for, with what it is held against."""
        cls = class_of(monitor.maker)
        if cls and any(map(self._is_model, self.classes.heirs(cls))):
            return self._in_model(monitor, cls)
        groups = monitor.wanted(self.resolver)
        if not groups:
            return []
        watched = self.around(monitor.maker, makes_one=len(groups) == 1)
        return [(group, watched) for group in groups]

    def around(self, maker: ast.AST, makes_one: bool = True) -> Watched:
        """For a callback that is made outside a model: what is fitted with it, or else in its file.

        A call that makes several callbacks is not tied to the fits that are seen: others may get the rest.
        """
        source = source_of(maker)
        fits = [fit for fit in self._fits if makes_one and fit.uses(maker)]
        fits = fits or [fit for fit in self._fits if fit.source is source]
        models = [model for fit in fits for model in fit.models]
        if any(map(self._is_foreign, (*models, *(c for fit in fits for c in fit.callbacks)))):
            return _UNRESOLVED
        classes = classes_in(models)
        if not models or len(classes) < len(models):
            local = [each for each in source.index.classes if self._is_model(each)]
            if not local or self._is_imported(source):
                return self._whole_project
            classes += [each for each in self._all if each in local or each.name in source.text]
        return self._watched(classes, {source, *(fit.source for fit in fits)})

    def of_config(self, config: Config) -> Watched:
        models, callbacks = self._configured(config)
        if any(map(self._is_foreign, models + callbacks)):
            return _UNRESOLVED
        classes = [cls for cls in classes_in(models) if self._is_model(cls)]
        return self._watched(classes, set()) if classes else self._whole_project

    def _in_model(self, monitor: Monitor, cls: ast.ClassDef) -> list[tuple[tuple[str, ...], Watched]]:
        """A base class's monitor is held against all the models that inherit it, and some of them alone."""
        askers: dict[tuple[str, ...], list[ast.ClassDef]] = {}
        for heir in self.classes.heirs(cls):
            resolver = self._resolver(heir)
            for group in monitor.wanted(resolver) if resolver.may_run(monitor.maker) else []:
                askers.setdefault(group, []).append(heir)
        found = []
        for group, heirs in askers.items():
            together = self._when_fitted(heirs)
            found.append((group, together))
            if is_unconditional(monitor.maker) and any(is_logged(name, together.logged) for name in group):
                # A model that logs nothing like the name may never be trained by itself.
                alone = (self._when_fitted([heir]) for heir in heirs if self.classes.heirs(heir) == [heir])
                found += [(group, each) for each in alone if any(is_misspelt(n, each.logged) for n in group)]
        return found

    def _when_fitted(self, models: list[ast.ClassDef]) -> Watched:
        fits = [fit for fit in self._fits if set(classes_in(fit.models)) & set(models)]
        callbacks = [callback for fit in fits for callback in fit.callbacks]
        if not any(map(self._is_complete, models)) or any(map(self._is_foreign, callbacks)):
            return _UNRESOLVED
        return self._watched(models, {fit.source for fit in fits})

    def _watched(self, models: list[ast.ClassDef], involved: set[Source]) -> Watched:
        models = list(dict.fromkeys(models))
        if not any(map(self._is_model, models)):
            return _UNRESOLVED
        logged: set[str] = set()
        homes = {source_of(base) for model in models for base in self.classes.ancestors(model)}
        for model in models:
            if model not in self._own:
                self._own[model] = logged_by(self._resolver(model), model)
            logged |= self._own[model]
            if ANY in logged:
                return _UNRESOLVED
        for source in homes:
            logged.update(rate_names(self.resolver, source))
        other_scripts = {fit.source for fit in self._fits} - involved - homes if involved else set()
        for source in list(self.program.sources.values()):
            if source not in other_scripts or self._is_imported(source):
                if source not in self._outside:
                    self._outside[source] = logged_from_outside(self.resolver, source)
                logged |= self._outside[source]
        if any(source.hides(".log") for source in involved):
            return _UNRESOLVED
        return Watched(models, logged)

    @cached_property
    def _whole_project(self) -> Watched:
        """For a monitor that nothing ties to one model."""
        models = self._all
        used = [value for fit in self._fits for value in (*fit.models, *fit.callbacks)]
        for config in self.program.configs.values():
            used += [value for values in self._configured(config) for value in values]
        unread = any(source.hides("self.log") for source in self.program.sources.values())
        if unread or any(map(self._is_foreign, used)) or not any(map(self._is_complete, models)):
            return _UNRESOLVED
        return self._watched(models, set())

    @cached_property
    def _all(self) -> list[ast.ClassDef]:
        hints = ("LightningModule", *_STEPS)
        sources = dict.fromkeys(source for hint in hints for source in self.program.containing(hint))
        models = [cls for source in sources for cls in source.index.classes if self._is_model(cls)]
        return list(dict.fromkeys(heir for model in models for heir in self.classes.heirs(model)))

    @cached_property
    def _fits(self) -> list[Fit]:
        return list(fits_in(self.resolver))

    def _configured(self, config: Config) -> tuple[Values, Values]:
        """The models and the callbacks that a config names."""
        models = [v for name in config.models() for v in self._named(config, name) or [Outside(f".{name}")]]
        # LightningCLI knows Lightning's own callbacks by their bare names.
        return models, [value for name in config.callbacks() for value in self._named(config, name)]

    def _named(self, config: Config, dotted: str) -> Values:
        module, _, name = dotted.rpartition(".")
        if not all(part.isidentifier() for part in dotted.split(".")):
            return [Outside(f".{name}")]
        if module and module != "__main__":
            return self.resolver.attribute(self.resolver.module(config.path, module), name)
        return [
            cls for each in self.program.containing(name) for cls in each.index.classes if cls.name == name
        ]

    def _resolver(self, model: ast.ClassDef) -> Resolver:
        if model not in self._resolvers:
            self._resolvers[model] = Resolver(self.program, self.classes, model)
        return self._resolvers[model]

    def _is_model(self, cls: ast.ClassDef) -> bool:
        return self._has_steps(cls) or any(
            base.name == "LightningModule" for base in self.classes.outside(cls)
        )

    def _has_steps(self, cls: ast.ClassDef) -> bool:
        return any(self.classes.member(cls, hook) for hook in _STEPS)

    def _is_complete(self, cls: ast.ClassDef) -> bool:
        """Whether the class is meant for use as it is. The heirs of any other may be out of sight."""
        family = self.classes.ancestors(cls)
        names = {node.name for base in family for node in base.body if isinstance(node, Function)}
        methods = [node for name in names for node in self.classes.member(cls, name)]
        if any(isinstance(node, Function) and is_decorated(node, "abstractmethod") for node in methods):
            return False
        return self._has_steps(cls)

    def _is_foreign(self, value: Value) -> bool:
        """Whether this is a model or a callback that may log from code that is not read."""
        for cls in classes_in([value]):
            return any(map(self._is_foreign, self.classes.outside(cls)))
        return isinstance(value, Outside) and is_foreign(value)

    def _is_imported(self, source: Source) -> bool:
        stem = source.path.stem
        forms = (f"{stem} import", f"import {stem}")
        return stem == "__init__" or any(
            s is not source for form in forms for s in self.program.containing(form)
        )
