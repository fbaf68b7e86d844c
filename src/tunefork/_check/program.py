"""The source files of one project, each parsed only when a question touches it."""

from __future__ import annotations

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from tunefork._check.configs import Config
from tunefork._check.files import YAML_SUFFIXES, Unreadable, read
from tunefork._check.notebook import read_notebook
from tunefork._check.syntax import Function, is_stored, link, outwards, parent, parse, scope_of

LIBRARIES = frozenset(
    {"lightning", "pytorch_lightning", "torch", "torchmetrics", "ray", "tunefork", "optuna"}
)
"""Packages whose classes are known to log nothing that a user would monitor."""


class Index:
    """Where each name is bound and used in one file."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        self.mentions: dict[str, list[ast.Name | ast.Attribute]] = defaultdict(list)
        self.classes: list[ast.ClassDef] = []
        self.dicts: list[ast.Dict] = []
        self.item_stores: list[ast.Subscript] = []
        self.stars: list[ast.ImportFrom] = []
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

    def _bind(self, name: str, node: ast.AST) -> None:
        self.bindings[scope_of(node), name].append(node)


class Source:
    """A Python file or a notebook. One that can't be read is empty, and has `problems`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[Unreadable] = []
        self.text = ""
        self.unparsed = ""
        self._places: list[tuple[int, str]] = []
        try:
            if path.suffix == ".ipynb":
                notebook = read_notebook(read(path))
                self.text, self._places = "\n".join(notebook.lines), notebook.places
                self.problems, self.unparsed = notebook.problems, notebook.unparsed
            else:
                self._decode(read(path))
        except Unreadable as error:
            self.problems.append(error)

    def _decode(self, data: bytes) -> None:
        try:
            self.text = decode_source(data)
        except (SyntaxError, ValueError, LookupError) as error:
            self.unparsed = data.replace(b"\0", b"").decode("latin-1")
            raise Unreadable("not UTF-8 text, nor in an encoding that it declares") from error

    def parsed(self) -> ast.Module:
        try:
            return parse(self.text)
        except Unreadable as error:
            self.problems.append(error)
            self.text, self.unparsed = "", self.text
            return parse("")

    @cached_property
    def index(self) -> Index:
        tree = self.parsed()
        tree._source = self  # type: ignore[attr-defined]
        return Index(tree)

    def place(self, line: int) -> tuple[int, str]:
        """The line in the file, and for a notebook the cell."""
        return self._places[line - 1] if self._places else (line, "")


def source_of(node: ast.AST) -> Source:
    *_, tree = outwards(node)
    source: Source = tree._source  # type: ignore[attr-defined]
    return source


class Program:
    def __init__(self, paths: Iterable[Path]) -> None:
        every = dict.fromkeys(paths)
        self.configs = {path: Config(path) for path in every if path.suffix in YAML_SUFFIXES}
        self.sources = {path: Source(path) for path in every if path not in self.configs}
        self._containing: dict[tuple[str, int], list[Source]] = {}
        self._found: dict[tuple[Path, str, int], Path | None] = {}

    def containing(self, text: str) -> list[Source]:
        # Following an import can add a source.
        key = text, len(self.sources)
        if key not in self._containing:
            self._containing[key] = [source for source in self.sources.values() if text in source.text]
        return self._containing[key]

    def mentions(self, name: str) -> list[ast.Name | ast.Attribute]:
        return [node for source in self.containing(name) for node in source.index.mentions.get(name, [])]

    def source(self, module: Path) -> Source | None:
        """The code of a module, given as its file or its package's folder."""
        path = module if module.suffix == ".py" else module / "__init__.py"
        if path not in self.sources and _exists(path):
            self.sources[path] = Source(path)
        return self.sources.get(path)

    def find(self, importer: Path, dotted: str, level: int = 0) -> Path | None:
        """The file or folder that an import names, unless it is outside the project."""
        key = importer.parent, dotted, level
        if key not in self._found:
            self._found[key] = self._search(importer, dotted.split(".") if dotted else [], level)
        return self._found[key]

    def _search(self, importer: Path, parts: list[str], level: int) -> Path | None:
        if level:
            folders = list(importer.parents)[level - 1 : level]
        elif not parts or parts[0] in LIBRARIES or parts[0] in sys.stdlib_module_names:
            return None
        else:
            folders = [folder / inner for folder in importer.parents for inner in ("", "src")]
        for folder in folders:
            found = module_at(folder.joinpath(*parts))
            # A folder of configs or data may share its name with an installed package.
            if found and found != importer and (level or found.suffix == ".py" or self._holds_code(found)):
                return found
        # The script may extend sys.path.
        ending = (*parts[:-1], f"{parts[-1]}.py") if parts else ()
        matches = [path for path in self.sources if path.parts[-len(parts) :] == ending and path != importer]
        loose = len(matches) == 1 and not _exists(matches[0].parents[len(parts) - 1] / "__init__.py")
        return matches[0] if loose and not level else None

    def _holds_code(self, folder: Path) -> bool:
        return (
            _exists(folder / "__init__.py")
            or next(folder.glob("*.py"), None) is not None
            or any(folder in path.parents for path in self.sources)
        )


def module_at(path: Path) -> Path | None:
    file = path.parent / f"{path.name}.py"
    if _exists(path / "__init__.py"):
        return path
    return file if _exists(file) else path if os.path.isdir(path) else None


def _exists(path: Path) -> bool:
    # Unlike Path.exists, this does not raise in a folder that may not be read.
    return os.path.exists(path)
