"""Where each name is bound and used in one file."""

from __future__ import annotations

import ast
from collections import defaultdict

from tunefork._check.syntax import Comprehension, Function, is_stored, link, parent, reaching, scope_of

# Sorting out which binding reaches which use is quadratic. Past this many, any of them may.
_MOST_ORDERED = 100


class Index:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        self.mentions: dict[str, list[ast.Name | ast.Attribute]] = defaultdict(list)
        self.classes: list[ast.ClassDef] = []
        self.dicts: list[ast.Dict] = []
        self.item_stores: list[ast.Subscript] = []
        self.stars: list[ast.ImportFrom] = []
        self.imports: list[ast.alias] = []
        self._bound: dict[ast.Name, list[ast.AST]] = {}
        renamed: dict[str, str] = {}
        shared: list[tuple[ast.AST, str]] = []
        for node in link(tree):
            above = parent(node)
            if isinstance(node, ast.Name):
                self.mentions[node.id].append(node)
                if is_stored(node) and not (isinstance(above, ast.AnnAssign) and above.value is None):
                    self._bind(node.id, node)
            elif isinstance(node, ast.Attribute):
                self.mentions[node.attr].append(node)
            elif isinstance(node, ast.arg):
                self._bind(node.arg, node)
            elif isinstance(node, Function | ast.ClassDef):
                self._bind(node.name, node)
                if isinstance(node, ast.ClassDef):
                    self.classes.append(node)
            elif isinstance(node, ast.Dict):
                self.dicts.append(node)
            elif isinstance(node, ast.Subscript) and is_stored(node):
                self.item_stores.append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                shared += [(node, name) for name in node.names]
            elif isinstance(node, ast.alias):
                self.imports.append(node)
                if node.name == "*" and isinstance(above, ast.ImportFrom):
                    self.stars.append(above)
                self._bind(node.asname or node.name.partition(".")[0], node)
                if node.asname:
                    renamed[node.asname] = node.name
        for alias, name in renamed.items():
            if alias != name:
                self.mentions[name] += self.mentions[alias]
        for node, name in shared:
            outer = tree if isinstance(node, ast.Global) else scope_of(scope_of(node))
            self.bindings[outer, name] += self.bindings.pop((scope_of(node), name), [])

    def bound_at(self, use: ast.Name) -> list[ast.AST]:
        """The bindings that a name may have where it is used."""
        if use not in self._bound:
            self._bound[use] = self._visible(use)
        return self._bound[use]

    def uses_of(self, bindings: list[ast.AST], name: str) -> list[ast.AST]:
        """The places where `name` may have one of the bindings."""
        wanted = set(bindings)
        uses = (use for use in self.mentions[name] if isinstance(use, ast.Name) and not is_stored(use))
        return [use for use in uses if not wanted.isdisjoint(self.bound_at(use))]

    def _visible(self, use: ast.Name) -> list[ast.AST]:
        scope, direct = scope_of(use), True
        while True:
            found = self.bindings.get((scope, use.id))
            if found and (direct or not isinstance(scope, ast.ClassDef)):
                ordered = direct and not isinstance(scope, Comprehension | ast.Lambda)
                return reaching(found, use) if ordered and 1 < len(found) <= _MOST_ORDERED else found
            if scope is self.tree:
                return []
            scope, direct = scope_of(scope), direct and isinstance(scope, Comprehension)

    def _bind(self, name: str, node: ast.AST) -> None:
        self.bindings[scope_of(node), name].append(node)
