"""Turns a notebook into one Python text, and remembers where each line came from."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import dataclass, field

from tunefork._check.files import Unreadable
from tunefork._check.syntax import parse

_PYTHON_CELL = re.compile(r"%%(time|timeit|capture|prun|(write)?file\s.*\.py)\b")
_TIMED = re.compile(r"^(\s*)%time\s+")
_MAGIC = re.compile(r"^(\s*)(?:(?:[\w, ]+=\s*)?(?:%[a-zA-Z]|!(?!=))|\?|[\w.]+\?+\s*$)")
_BARE_MAGIC = re.compile(r"^(\s*)(pip|conda|cd|ls|pwd)\s+[^\s=(]")


@dataclass
class Notebook:
    lines: list[str] = field(default_factory=list)
    places: list[tuple[int, str]] = field(default_factory=list)
    """For each of `lines`, its line in the file and its place as the user sees it."""
    problems: list[Unreadable] = field(default_factory=list)
    unparsed: str = ""


def read_notebook(data: bytes) -> Notebook:
    try:
        raw = data.decode("utf-8-sig")
        document = json.loads(raw)
        language = str(document.get("metadata", {}).get("kernelspec", {}).get("language", "python"))
        cells = [(cell["cell_type"], "".join(cell.get("source", ""))) for cell in document["cells"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Unreadable("not a Jupyter notebook in format 4", getattr(error, "lineno", 1)) from error
    notebook = Notebook()
    if not language.lower().startswith("python"):
        return notebook
    starts = [match.end() for match in re.finditer(r'(?<!\\)"source"\s*:', raw)]
    offset, file_line = 0, 1
    for number, (kind, source) in enumerate(cells, 1):
        if kind != "code":
            continue
        lines = re.split(r"\r\n|\r|\n", source)
        cursor = max(offset, starts[number - 1] if len(starts) == len(cells) else 0)
        end = starts[number] if number < len(starts) == len(cells) else len(raw)
        places = []
        for index, line in enumerate(lines, 1):
            for escaped in (False, True):
                written = json.dumps(line, ensure_ascii=escaped)[1:-1]
                found = raw.find(written, cursor, end)
                if found >= 0:
                    file_line += raw.count("\n", offset, found)
                    offset, cursor = found, found + len(written)
                    break
            places.append((file_line, f"cell {number}, line {index}: "))
        try:
            code = _python_in(lines)
        except Unreadable as error:
            file_place = places[min(error.line, len(places)) - 1][0]
            notebook.problems.append(Unreadable(f"cell {number} {error}", file_place, is_partial=True))
            notebook.unparsed += source
        else:
            notebook.lines += code
            notebook.places += places[: len(code)]
    return notebook


def _python_in(lines: list[str]) -> list[str]:
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("%%") and not _PYTHON_CELL.match(first):
        return []
    try:
        parse("\n".join(lines))
    except Unreadable:
        lines = textwrap.dedent("\n".join(_without_magics(lines))).split("\n")
        parse("\n".join(lines))
    return lines


def _without_magics(lines: list[str]) -> list[str]:
    kept = []
    continued = False
    for line in lines:
        line = _TIMED.sub(r"\1", line)
        magic = _MAGIC.match(line) or _BARE_MAGIC.match(line)
        if continued or line.lstrip().startswith("%%"):
            kept.append("")
        else:
            kept.append(f"{magic[1]}pass" if magic else line)
        continued = (continued or magic is not None) and line.endswith("\\")
    return kept
