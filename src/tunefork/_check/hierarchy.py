"""Which of the project's classes inherit from which."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable

from tunefork._check.program import Program, source_of
from tunefork._check.shapes import Outside, Value, Values
from tunefork._check.syntax import parent


class Hierarchy:
    def __init__(self, program: Program, resolve: Callable[[ast.expr], Values]) -> None:
        self._program = program
        self._resolve = resolve
        self._lineages: dict[ast.ClassDef, Values] = {}
        self._heirs: dict[ast.ClassDef, list[ast.ClassDef]] = {}

    def lineage(self, cls: ast.ClassDef) -> Values:
        """The class and its bases in the order of look-up, those outside the project included."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]
            found: list[Value] = [cls]
            for base in cls.bases:
                for value in self._resolve(base.value if isinstance(base, ast.Subscript) else base):
                    found += self.lineage(value) if isinstance(value, ast.ClassDef) else [value]
            self._lineages[cls] = list(dict.fromkeys(reversed(found)))[::-1]
        return self._lineages[cls]

    def ancestors(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The part of the lineage that is in the project."""
        return [base for base in self.lineage(cls) if isinstance(base, ast.ClassDef)]

    def outside(self, cls: ast.ClassDef) -> list[Outside]:
        """The part of the lineage that is in other packages."""
        return [base for base in self.lineage(cls) if isinstance(base, Outside)]

    def heirs(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and all that inherit from it."""
        if cls not in self._heirs:
            found = self._heirs[cls] = [cls]
            for known in found:
                for mention in self._program.mentions(known.name):
                    above = parent(mention)
                    heir = parent(above) if isinstance(above, ast.Subscript) else above
                    if isinstance(heir, ast.ClassDef) and heir not in found and known in self.lineage(heir):
                        found.append(heir)
        return self._heirs[cls]

    def member(self, cls: ast.ClassDef, name: str) -> list[ast.AST]:
        """What the body of the class, or of its nearest base that has one, binds to `name`."""
        return definitions(self.ancestors(cls), name)


def definitions(classes: Iterable[ast.ClassDef], name: str) -> list[ast.AST]:
    """The bindings of `name` in the first of the classes that has any."""
    found = (source_of(cls).index.bindings.get((cls, name)) for cls in classes)
    return next(filter(None, found), [])
