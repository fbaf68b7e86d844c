"""Works out what string formatting and string methods give."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import count
from string import Formatter

from tunefork._check.names import ANY, joined
from tunefork._check.shapes import Values, texts

Fields = Callable[[str | int], Values]
PURE_METHODS = (
    "lower",
    "upper",
    "strip",
    "lstrip",
    "rstrip",
    "replace",
    "removeprefix",
    "removesuffix",
    "title",
    "capitalize",
)


def braces(template: str, field: Fields) -> list[str]:
    """`template.format(...)`"""
    if ANY in template:
        return [ANY]
    parts = []
    position = count()
    try:
        for literal, name, spec, conversion in Formatter().parse(template):
            parts.append([literal])
            if name is not None:
                key = next(position) if not name else int(name) if name.isdigit() else name
                parts.append([ANY] if spec or conversion else texts(field(key)))
    except ValueError:
        return [ANY]
    return joined(parts)


def percents(template: str, field: Fields) -> list[str]:
    """`template % ...`"""
    if ANY in template:
        return [ANY]
    parts = []
    position = count()
    end = 0
    for match in re.finditer(r"%(?:\((\w+)\))?([-#+ .\d]*[a-zA-Z%])", template):
        parts.append([template[end : match.start()]])
        end = match.end()
        if match[2] == "%":
            parts.append(["%"])
        else:
            key = match[1] or next(position)
            parts.append(texts(field(key)) if match[2] in ("s", "d") else [ANY])
    return joined([*parts, [template[end:]]])


def applied(text: str, method: str, arguments: list[list[str]]) -> str:
    """One of `PURE_METHODS`."""
    if ANY in text or any(len(choices) > 1 or ANY in choices[0] for choices in arguments):
        return ANY
    try:
        return joined([[getattr(text, method)(*(choices[0] for choices in arguments))]])[0]
    except TypeError:
        return ANY
