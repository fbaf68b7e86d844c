"""Follows a name to what was bound to it: assignments, imports, class members and callers' arguments."""

from __future__ import annotations

import ast
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tunefork._check.names import ANY
from tunefork._check.program import Program, module_at, source_of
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
    subscript,
    unknown,
)
from tunefork._check.syntax import (
    Comprehension,
    Function,
    call_of,
    class_of,
    is_decorated,
    is_self,
    is_stored,
    last_name,
    parent,
    reaching,
    scope_of,
)

_READ_ONLY_CALLS = ("log_dict", "log", "print", "append", "update", "extend", "info", "debug", "log_metrics")


class Lookup(ABC):
    """With a `model`, `self` in that class and its bases is taken to be that model."""

    def __init__(self, program: Program, model: ast.ClassDef | None = None) -> None:
        self.program = program
        self.model = model
        self._lineages: dict[ast.ClassDef, list[Value]] = {}
        self._heirs: dict[ast.ClassDef, list[ast.ClassDef]] = {}
        self._importing: set[tuple[Path, str]] = set()

    @abstractmethod
    def value(self, node: ast.AST, frame: Frame) -> Values: ...

    @abstractmethod
    def parameter(self, node: ast.arg) -> Values: ...

    @abstractmethod
    def returned(self, function: Function, frame: Frame) -> Values: ...

    @abstractmethod
    def fields(self, cls: ast.ClassDef, name: str) -> Values: ...

    def lazy(self, node: ast.AST, frame: Frame) -> Lazy:
        return partial(self.value, node, frame)

    def lineage(self, cls: ast.ClassDef) -> list[Value]:
        """The class and its bases in the order of look-up, those outside the project included."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]
            found: list[Value] = [cls]
            for base in cls.bases:
                for value in self.value(base.value if isinstance(base, ast.Subscript) else base, {}):
                    found += self.lineage(value) if isinstance(value, ast.ClassDef) else [value]
            self._lineages[cls] = list(dict.fromkeys(reversed(found)))[::-1]
        return self._lineages[cls]

    def ancestors(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        return [base for base in self.lineage(cls) if isinstance(base, ast.ClassDef)]

    def heirs(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and all that inherit from it."""
        if cls not in self._heirs:
            found = self._heirs[cls] = [cls]
            for known in found:
                for mention in self.program.mentions(known.name):
                    above = parent(mention)
                    heir = parent(above) if isinstance(above, ast.Subscript) else above
                    if isinstance(heir, ast.ClassDef) and heir not in found and known in self.lineage(heir):
                        found.append(heir)
        return self._heirs[cls]

    def selves(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        return [self.model] if self.model and cls in self.lineage(self.model) else self.heirs(cls)

    def definitions(self, classes: list[ast.ClassDef], name: str) -> list[ast.AST]:
        """The bindings of `name` in the first of the classes that has any."""
        found = (source_of(cls).index.bindings.get((cls, name)) for cls in classes)
        return next(filter(None, found), [])

    def bindings(self, node: ast.Name) -> list[ast.AST]:
        index = source_of(node).index
        scope, direct = scope_of(node), True
        while True:
            found = index.bindings.get((scope, node.id))
            if found and (direct or not isinstance(scope, ast.ClassDef)):
                ordered = direct and len(found) > 1 and not isinstance(scope, Comprehension | ast.Lambda)
                return reaching(found, node) if ordered else found
            if scope is index.tree:
                return []
            scope, direct = scope_of(scope), direct and isinstance(scope, Comprehension)

    def variable(self, node: ast.Name, frame: Frame) -> Values:
        cls = class_of(node)
        if cls and is_self(node):
            return [Instance(heir) if node.id == "self" else heir for heir in self.selves(cls)]
        bindings = self.bindings(node)
        if not bindings:
            return self.starred(source_of(node).path, node.id) or [Outside(node.id)]
        values = [value for binding in bindings for value in self.bound(binding, frame)]
        if not any(isinstance(value, Items | Table) for value in values):
            return values
        uses = [
            use
            for use in source_of(node).index.mentions[node.id]
            if isinstance(use, ast.Name) and _may_change(use) and set(self.bindings(use)) & set(bindings)
        ]
        return self._with_changes(values, list(uses), frame)

    def bound(self, node: ast.AST, frame: Frame) -> Values:
        """What a definition, an import, a parameter or the target of an assignment is given."""
        above = parent(node)
        if isinstance(node, ast.arg):
            return frame[node]() if node in frame else self.parameter(node)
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

    def starred(self, importer: Path, name: str) -> Values:
        """What `from module import *` gives to `name`."""
        if (importer, name) in self._importing:
            return []
        self._importing.add((importer, name))
        try:
            stars = self.program.sources[importer].index.stars
            modules = [self.module(importer, star.module or "", star.level) for star in stars]
            inside = [v for module in modules if isinstance(module, Path) for v in self._global(module, name)]
            lightning = [m for m in modules if isinstance(m, Outside) and "lightning" in m.dotted]
            return inside or (self.attribute(lightning[-1], name) if lightning and name[0].isupper() else [])
        finally:
            self._importing.remove((importer, name))

    def _global(self, module: Path, name: str) -> Values:
        source = self.program.source(module)
        if source is None:
            return []
        bindings = source.index.bindings.get((source.index.tree, name), [])
        if (module, f".{name}") in self._importing:
            return []
        self._importing.add((module, f".{name}"))
        try:
            values = [value for binding in bindings for value in self.bound(binding, {})]
        finally:
            self._importing.remove((module, f".{name}"))
        if any(isinstance(value, Items | Table) for value in values):
            return self._with_changes(values, self.program.mentions(name), {})
        return values or self.starred(source.path, name)

    def attribute(self, owner: Value, name: str) -> Values:
        if isinstance(owner, Outside):
            return [Outside(f"{owner.dotted}.{name}") if owner.call is None else ANY]
        if isinstance(owner, Path):
            return self._global(owner, name) or [module_at(owner / name) or Outside(f".{name}")]
        if isinstance(owner, Instance | ast.ClassDef):
            return self._member(owner.of if isinstance(owner, Instance) else owner, name)
        # A member of an enumeration stands as its value.
        return [owner if isinstance(owner, str) and name == "value" else ANY]

    def _member(self, cls: ast.ClassDef, name: str) -> Values:
        family = self.ancestors(cls)
        values: Values = []
        for definition in self.definitions(family, name):
            if not isinstance(definition, Function):
                values += self.bound(definition, {})
            elif is_decorated(definition, "property", "cached_property"):
                values += self.returned(definition, {})
            elif not is_decorated(definition, "setter"):
                return [definition]
        uses = [
            use
            for use in self.program.mentions(name)
            if isinstance(use, ast.Attribute) and (class_of(use) in family or not is_self(use.value))
        ]
        for use in filter(is_stored, uses):
            owners = [Instance(cls)] if is_self(use.value) else self.value(use.value, {})
            if ANY in owners or any(base in owners or Instance(base) in owners for base in family):
                values += self.bound(use, {})
        values += self.fields(cls, name)
        return self._with_changes(values, [use for use in uses if is_self(use.value)], {}) or [ANY]

    def _with_changes(
        self, values: Values, uses: list[ast.Name | ast.Attribute] | list[ast.Attribute], frame: Frame
    ) -> Values:
        """The values, with all that is put into those that are containers after they are made."""
        added = tuple(entry for use in uses if _may_change(use) for entry in self.additions(use, frame))
        changed: Values = []
        for value in values:
            if added and isinstance(value, Table):
                value = Table(value.entries + added, value.is_metrics)
            elif added and isinstance(value, Items):
                value = Items(value.items + tuple(held for _, held in added))
            changed.append(value)
        return changed

    def additions(self, use: ast.AST, frame: Frame) -> Iterator[tuple[Lazy, Lazy]]:
        """The keys and values that the code around `use` puts into that container."""
        above = parent(use)
        call = call_of(above)
        if isinstance(above, ast.Subscript):
            if above.value is use and is_stored(above):
                yield self.lazy(above.slice, frame), partial(self.bound, above, frame)
        elif isinstance(above, ast.Attribute):
            if call and above.attr == "update":
                yield from self.merged(call, frame)
            elif call and call.args and above.attr == "extend":
                yield unknown, lambda: elements(self.value(call.args[0], frame))
            elif call and call.args and above.attr in ("append", "add", "insert", "setdefault"):
                yield self.lazy(call.args[0], frame), self.lazy(call.args[-1], frame)
        elif isinstance(above, ast.Call | ast.keyword):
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
                    yield partial(subscript, pairs, [0]), partial(subscript, pairs, [1])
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
    return isinstance(above, ast.Attribute) and above.attr in (
        "update",
        "extend",
        "append",
        "add",
        "insert",
        "setdefault",
    )


def _may_change(use: ast.AST) -> bool:
    above = parent(use)
    return (
        _is_written(use)
        or isinstance(above, ast.Call)
        or (isinstance(above, ast.keyword) and bool(above.arg))
    )
