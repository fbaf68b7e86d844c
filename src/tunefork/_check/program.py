"""The source files of one project, each parsed only when a question touches it."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from tunefork._check.configs import Config
from tunefork._check.files import INSTALLED, YAML_SUFFIXES, Unreadable, read
from tunefork._check.index import Index
from tunefork._check.notebook import read_notebook
from tunefork._check.syntax import outwards, parent, parse

LIBRARIES = frozenset(
    {"lightning", "pytorch_lightning", "torch", "torchmetrics", "ray", "tunefork", "optuna"}
)
"""Packages whose classes are known to log nothing that a user would monitor."""
_MOST_FILES = 50


class Source:
    """A Python file or a notebook. One that can't be read is empty, and has `problems`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._problems: list[Unreadable] = []
        self.text = ""
        self._unparsed = ""
        self._is_checked = False
        self._places: list[tuple[int, str]] = []
        try:
            if path.suffix == ".ipynb":
                notebook = read_notebook(read(path))
                self.text, self._places = "\n".join(notebook.lines), notebook.places
                self._problems, self._unparsed = notebook.problems, notebook.unparsed
            else:
                self._decode(read(path))
        except Unreadable as error:
            self._problems.append(error)

    def _decode(self, data: bytes) -> None:
        try:
            self.text = decode_source(data)
        except (SyntaxError, ValueError, LookupError) as error:
            self._unparsed = data.replace(b"\0", b"").decode("latin-1")
            raise Unreadable("not UTF-8 text, nor in an encoding that it declares") from error

    def _parse(self) -> ast.Module:
        self._is_checked = True
        try:
            return parse(self.text)
        except Unreadable as error:
            self._problems.append(error)
            self.text, self._unparsed = "", self.text
            return parse("")

    @cached_property
    def index(self) -> Index:
        tree = self._parse()
        tree._source = self  # type: ignore[attr-defined]
        return Index(tree)

    @property
    def problems(self) -> list[Unreadable]:
        if not self._is_checked:
            self._parse()
        return self._problems

    def hides(self, text: str) -> bool:
        """Whether the text stands in code that does not parse."""
        return (
            (text in self.text or text in self._unparsed) and bool(self.problems) and text in self._unparsed
        )

    def place(self, line: int) -> tuple[int, str]:
        """The line in the file, and for a notebook a prefix that names the cell."""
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
        self._by_stem: dict[str, list[Path]] = {}
        for path in self.sources:
            if path.suffix == ".py":
                self._by_stem.setdefault(path.stem, []).append(path)
        self._code_folders = {folder for path in self.sources for folder in path.parents}
        self._containing: dict[tuple[str, int], list[Source]] = {}
        self._found: dict[tuple[Path, str, int], Path | None] = {}

    def containing(self, words: str) -> list[Source]:
        """The files in which the text stands, other than as the start of a longer word."""
        # Following an import can add a source.
        key = words, len(self.sources)
        if key not in self._containing:
            pattern = re.compile(re.escape(words) + r"\b")
            self._containing[key] = [
                source for source in self.sources.values() if pattern.search(source.text)
            ]
        return self._containing[key]

    def mentions(self, name: str) -> list[ast.Name | ast.Attribute]:
        return [node for source in self.containing(name) for node in source.index.mentions.get(name, [])]

    def attributes(self, name: str) -> list[ast.Attribute]:
        """Each `something.name`. This parses far fewer files than `mentions`."""
        nodes = (
            node for source in self.containing(f".{name}") for node in source.index.mentions.get(name, [])
        )
        return [node for node in nodes if isinstance(node, ast.Attribute)]

    def is_everywhere(self, name: str) -> bool:
        """Whether so many files use an attribute of this name that it is better left unknown than traced."""
        return len(self.containing(f".{name}")) > _MOST_FILES

    def reached_from(self, start: Source) -> list[Source]:
        """The file, and those of the project that it imports, directly or not."""
        reached = [start]
        for source in reached:
            for alias in source.index.imports:
                package, level = (
                    getattr(parent(alias), "module", None) or "",
                    getattr(parent(alias), "level", 0),
                )
                for dotted in (package, f"{package}.{alias.name}".lstrip(".")):
                    module = self.find(source.path, dotted, level)
                    if module and (found := self.source(module)) and found not in reached:
                        reached.append(found)
        return reached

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
            # In an installed package, the packages beside it are not part of the project.
            above = [
                f for f in importer.parents if f.name not in INSTALLED or f / parts[0] in self._code_folders
            ]
            folders = [folder / inner for folder in above for inner in ("", "src")]
        for folder in folders:
            found = module_at(folder.joinpath(*parts))
            # A folder of configs or data may share its name with an installed package.
            if found and found != importer and (level or found.suffix == ".py" or self._holds_code(found)):
                return found
        # The script may extend sys.path.
        namesakes = self._by_stem.get(parts[-1], []) if parts else []
        matches = [p for p in namesakes if p.parts[-len(parts) : -1] == tuple(parts[:-1]) and p != importer]
        loose = len(matches) == 1 and not _exists(matches[0].parents[len(parts) - 1] / "__init__.py")
        return matches[0] if loose and not level else None

    def _holds_code(self, folder: Path) -> bool:
        return folder in self._code_folders or next(folder.glob("*.py"), None) is not None


def module_at(path: Path) -> Path | None:
    file = path.parent / f"{path.name}.py"
    if _exists(path / "__init__.py"):
        return path
    return file if _exists(file) else path if os.path.isdir(path) else None


def _exists(path: Path) -> bool:
    # Unlike Path.exists, this does not raise in a folder that may not be read.
    return os.path.exists(path)
