"""Follows a name to what was bound to it: assignments, imports, class members and callers' arguments."""

from __future__ import annotations

import ast
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from tunefork._check.hierarchy import Hierarchy
from tunefork._check.names import ANY
from tunefork._check.program import Program, Source, module_at, source_of
from tunefork._check.shapes import (
    Frame,
    Instance,
    Items,
    Lazy,
    Outside,
    Table,
    Value,
    Values,
    elements,
    entries,
    given,
    once,
    subscript,
    unknown,
)
from tunefork._check.syntax import (
    Function,
    call_of,
    class_of,
    function_of,
    is_decorated,
    is_self,
    is_stored,
    last_name,
    parent,
)

_WRITING_METHODS = ("update", "extend", "append", "add", "insert", "setdefault")
_READ_ONLY_CALLS = ("log_dict", "log", "print", "append", "update", "extend", "info", "debug", "log_metrics")


class Lookup(ABC):
    """With a `model`, `self` in that class and its bases is taken to be that model."""

    def __init__(self, program: Program, classes: Hierarchy, model: ast.ClassDef | None = None) -> None:
        self.program = program
        self.classes = classes
        self.model = model
        self._members: dict[tuple[ast.ClassDef, str], Lazy] = {}
        self._globals: dict[tuple[Path, str], Values] = {}
        self._additions: dict[tuple[ast.AST, Frame], list[tuple[Lazy, Lazy]]] = {}

    @abstractmethod
    def value(self, node: ast.AST, frame: Frame = ()) -> Values: ...

    @abstractmethod
    def parameter(self, node: ast.arg, frame: Frame = ()) -> Values: ...

    @abstractmethod
    def returned(self, function: Function, frame: Frame) -> Values: ...

    @abstractmethod
    def fields(self, cls: ast.ClassDef, name: str) -> Values: ...

    def lazy(self, node: ast.AST, frame: Frame) -> Lazy:
        return partial(self.value, node, frame)

    def selves(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        return (
            [self.model]
            if self.model and cls in self.classes.lineage(self.model)
            else self.classes.heirs(cls)
        )

    def variable(self, node: ast.Name, frame: Frame) -> Values:
        cls = class_of(node)
        if cls and is_self(node):
            return [Instance(heir) if node.id == "self" else heir for heir in self.selves(cls)]
        source = source_of(node)
        bindings = source.index.bound_at(node)
        if not bindings:
            return self._starred(source, node.id) or [Outside(node.id)]
        values = [value for binding in bindings for value in self.bound(binding, frame)]
        return self._with_changes(values, lambda: source.index.uses_of(bindings, node.id), frame)

    def bound(self, node: ast.AST, frame: Frame) -> Values:
        """What a definition, an import, a parameter or the target of an assignment is given."""
        above = parent(node)
        if isinstance(node, ast.arg):
            return self.parameter(node, frame)
        if isinstance(node, Function | ast.ClassDef):
            return [node]
        if isinstance(node, ast.alias):
            importer = source_of(node).path
            if isinstance(above, ast.ImportFrom):
                return self.attribute(self.module(importer, above.module or "", above.level), node.name)
            return [self.module(importer, node.name if node.asname else node.name.partition(".")[0])]
        if isinstance(above, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return self.value(above.value, frame) if above.value else []
        if isinstance(above, ast.AugAssign):
            return self.value(above, frame)
        if isinstance(above, ast.For | ast.comprehension):
            return elements(self.value(above.iter, frame))
        if isinstance(above, ast.Tuple | ast.List) and isinstance(node, ast.expr):
            starred = any(isinstance(target, ast.Starred) for target in above.elts)
            return subscript(self.bound(above, frame), [ANY if starred else above.elts.index(node)])
        return [ANY]

    def module(self, importer: Path, dotted: str, level: int = 0) -> Value:
        return self.program.find(importer, dotted, level) or Outside("." * level + dotted)

    def _starred(self, importer: Source, name: str) -> Values:
        """What `from module import *` gives to `name`."""
        modules = [self.module(importer.path, star.module or "", star.level) for star in importer.index.stars]
        inside = [v for module in modules if isinstance(module, Path) for v in self._global(module, name)]
        lightning = [m for m in modules if isinstance(m, Outside) and "lightning" in m.dotted]
        return inside or (self.attribute(lightning[-1], name) if lightning and name[0].isupper() else [])

    def _global(self, module: Path, name: str) -> Values:
        if (module, name) not in self._globals:
            # Empty meanwhile: `from . import name` in a package's __init__ means the submodule.
            self._globals[module, name] = []
            if source := self.program.source(module):
                bindings = source.index.bindings.get((source.index.tree, name), [])
                values = [value for binding in bindings for value in self.bound(binding, ())]
                values = self._with_changes(values, partial(self.program.mentions, name), ())
                self._globals[module, name] = values or self._starred(source, name)
        return self._globals[module, name]

    def attribute(self, owner: Value, name: str) -> Values:
        if isinstance(owner, Outside):
            return [Outside(f"{owner.dotted}.{name}") if owner.call is None else ANY]
        if isinstance(owner, Path):
            return self._global(owner, name) or [module_at(owner / name) or Outside(f".{name}")]
        if isinstance(owner, Instance | ast.ClassDef):
            key = owner.of if isinstance(owner, Instance) else owner, name
            return self._members.setdefault(key, once(partial(self._member, *key)))()
        # A member of an enumeration stands as its value.
        return [owner if isinstance(owner, str) and name == "value" else ANY]

    def _member(self, cls: ast.ClassDef, name: str) -> Values:
        family = self.classes.ancestors(cls)
        values: Values = []
        for definition in self.classes.member(cls, name):
            if not isinstance(definition, Function):
                values += self.bound(definition, ())
            elif is_decorated(definition, "property", "cached_property"):
                values += self.returned(definition, ())
            elif not is_decorated(definition, "setter"):
                return [definition]
        if self.program.is_everywhere(name):
            return [*values, ANY]
        uses = [
            use for use in self.program.attributes(name) if not is_self(use.value) or class_of(use) in family
        ]
        for use in filter(is_stored, uses):
            # What is restored is what was saved, and that was bound somewhere else.
            if getattr(function_of(use), "name", "") in ("on_load_checkpoint", "__setstate__"):
                continue
            owners = [Instance(cls)] if is_self(use.value) else self.value(use.value)
            if ANY in owners or any(base in owners or Instance(base) in owners for base in family):
                values += self.bound(use, ())
        values += self.fields(cls, name)
        return self._with_changes(values, lambda: [use for use in uses if is_self(use.value)], ()) or [ANY]

    def _with_changes(self, values: Values, uses: Callable[[], Iterable[ast.AST]], frame: Frame) -> Values:
        """The values, with all that is put into those that are containers after they are made."""
        if not any(isinstance(value, Items | Table) for value in values):
            return values
        added = tuple(entry for use in uses() for entry in self.additions(use, frame))
        changed: Values = []
        for value in values:
            # To update a metric collection is to feed it a batch.
            if added and isinstance(value, Table) and not value.is_metrics:
                value = Table(tuple(dict.fromkeys(value.entries + added)))
            elif added and isinstance(value, Items):
                value = Items(tuple(dict.fromkeys((*value.items, *(held for _, held in added)))))
            changed.append(value)
        return changed

    def additions(self, use: ast.AST, frame: Frame) -> list[tuple[Lazy, Lazy]]:
        """The keys and values that the code around `use` puts into that container."""
        if (use, frame) not in self._additions:
            self._additions[use, frame] = list(self._added(use, frame))
        return self._additions[use, frame]

    def _added(self, use: ast.AST, frame: Frame) -> Iterator[tuple[Lazy, Lazy]]:
        above = parent(use)
        call = call_of(above)
        if isinstance(above, ast.Subscript):
            if above.value is use and is_stored(above):
                yield self.lazy(above.slice, frame), once(partial(self.bound, above, frame))
        elif isinstance(above, ast.Attribute):
            if call and above.attr == "update":
                yield from self.merged(call, frame)
            elif call and call.args and above.attr == "extend":
                yield unknown, once(lambda: elements(self.value(call.args[0], frame)))
            elif call and call.args and above.attr in _WRITING_METHODS:
                yield self.lazy(call.args[0], frame), self.lazy(call.args[-1], frame)
        elif isinstance(above, ast.Call) or (isinstance(above, ast.keyword) and above.arg):
            user = above if isinstance(above, ast.Call) else parent(above)
            if isinstance(user, ast.Call) and user.func is not use and self._may_fill(user, frame):
                yield unknown, unknown

    def _may_fill(self, call: ast.Call, frame: Frame) -> bool:
        if last_name(call) in _READ_ONLY_CALLS:
            return False
        for callee in self.value(call.func, frame):
            if isinstance(callee, Function):
                names = {argument.arg for argument in ast.walk(callee.args) if isinstance(argument, ast.arg)}
                for node in ast.walk(callee):
                    if isinstance(node, ast.Name) and node.id in names and _is_written(node):
                        return True
            elif isinstance(parent(call), ast.Expr) and not (
                isinstance(callee, Outside) and callee.package in sys.stdlib_module_names
            ):
                return True
        return False

    def merged(self, call: ast.Call, frame: Frame) -> Iterator[tuple[Lazy, Lazy]]:
        """The entries that the arguments of `dict(...)` or `update(...)` give."""
        for argument in call.args:
            for value in self.value(argument, frame):
                if isinstance(value, Items):
                    pairs = elements([value])
                    yield once(partial(subscript, pairs, [0])), once(partial(subscript, pairs, [1]))
                else:
                    yield from entries([value])
        for keyword in call.keywords:
            if keyword.arg:
                yield given([keyword.arg]), self.lazy(keyword.value, frame)
            else:
                yield from entries(self.value(keyword.value, frame))


def _is_written(use: ast.AST) -> bool:
    above = parent(use)
    if isinstance(above, ast.Subscript):
        return above.value is use and is_stored(above)
    return isinstance(above, ast.Attribute) and above.attr in _WRITING_METHODS
