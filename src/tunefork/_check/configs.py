"""Reads monitors, class names and settings from LightningCLI and Hydra configs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from tunefork._check.files import Unreadable, read
from tunefork._check.names import ANY

_SIBLINGS = ("patience", "save_top_k")
_CLASS_KEYS = ("class_path", "_target_")
_TRAINING = re.compile(r"callback|checkpoint|ckpt|early_?stop|schedul|plateau|trainer", re.I)
_METRIC = re.compile(r"^(val|valid|validation|train)[_/]|(^|[\W_])(loss|acc|accuracy|f1|auc)($|[\W_])", re.I)
_NOT_LIGHTNING = re.compile(r"keras|tensorflow|skorch|fastai|ignite")
_DOTTED_CLASS = re.compile(r"(\w+\.)+[A-Z]\w*")
_REFERENCE = re.compile(r"\$\{([^${}]*)\}")


@dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]
    value: str
    line: int
    document: int

    @property
    def key(self) -> str:
        return self.path[-1]


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._problems: list[Unreadable] = []
        self.text = ""
        try:
            data = read(path)
            self.text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except Unreadable as error:
            self._problems.append(error)
        except UnicodeError:
            self._problems.append(Unreadable("not UTF-8 text"))

    @cached_property
    def settings(self) -> list[Setting]:
        """Every value in the file that is not null. Those that are not strings are `ANY`."""
        try:
            # Composing builds no objects, so any tag is safe. The C loader crashes on deep nesting.
            documents = enumerate(yaml.compose_all(self.text, Loader=yaml.SafeLoader))
            return [setting for number, root in documents for setting in _strings(root, (), number, set())]
        except (yaml.YAMLError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            reason = getattr(error, "problem", None) or str(error).splitlines()[0]
            self._problems.append(
                Unreadable(f"does not parse as YAML ({reason})", mark.line + 1 if mark else 1)
            )
        except RecursionError:
            self._problems.append(Unreadable("nested too deeply"))
        return []

    @property
    def problems(self) -> list[Unreadable]:
        return [] if self.settings else self._problems

    @property
    def may_monitor(self) -> bool:
        return "monitor" in self.text or "filename" in self.text

    @cached_property
    def _at(self) -> dict[tuple[int, tuple[str, ...]], Setting]:
        return {(setting.document, setting.path): setting for setting in self.settings}

    def values(self, key: str) -> list[str]:
        return [self.resolved(s) for s in self.settings if s.key == key] if key in self.text else []

    def resolved(self, setting: Setting, depth: int = 0) -> str:
        """The value, with each `${a.b}` filled in from this file where it can be."""

        def fill(match: re.Match[str]) -> str:
            dots = len(match[1]) - len(match[1].lstrip("."))
            path = (*(setting.path[:-dots] if dots else ()), *match[1][dots:].split("."))
            found = self._at.get((setting.document, path))
            return self.resolved(found, depth + 1) if found else ANY

        if depth > 3 or setting.value.count("${") > 8 or setting.value == "???" or "{{" in setting.value:
            return ANY
        value = _REFERENCE.sub(fill, setting.value)
        return ANY if "$" in value else value

    def monitors(self) -> Iterator[tuple[Setting, str]]:
        """Each `monitor` and checkpoint `filename`, with the class or section that it is given to."""
        if not self.may_monitor:
            return
        classes = {(s.document, s.path[:-1]): s.value for s in self.settings if s.key in _CLASS_KEYS}
        for setting in self.settings:
            if setting.key not in ("monitor", "filename"):
                continue
            section = setting.path[: -2 if setting.path[-2:-1] == ("init_args",) else -1]
            given = classes.get((setting.document, section))
            owner = given or ".".join(section)
            if _NOT_LIGHTNING.search(owner):
                continue
            if setting.key == "filename":
                wanted = re.search(r"model_?checkpoint", owner, re.I) is not None
            else:
                # Other tools have a `monitor` key too: Prometheus, for one.
                tuned = any((setting.document, (*setting.path[:-1], key)) in self._at for key in _SIBLINGS)
                keys = [self.path.stem, *(key for key in section if not key.isdigit())]
                named = _TRAINING.search(f"{given or ''} {keys[-1]}") or "callbacks" in keys
                wanted = bool(tuned or named or _METRIC.search(self.resolved(setting)))
            if wanted:
                yield setting, owner.rpartition(".")[2] if owner.rpartition(".")[2].isidentifier() else ""

    def models(self) -> list[str]:
        """The dotted names of the classes given as the model."""
        return [
            setting.value
            for setting, path in self._placed("model")
            if (path[-1] in _CLASS_KEYS and path[-2] in ("model", "models") and len(path) <= 4)
            or (path[-1] == "model" and len(path) <= 3 and _DOTTED_CLASS.fullmatch(setting.value))
        ]

    def callbacks(self) -> list[str]:
        """The dotted names of the classes given as callbacks."""
        placed = self._placed("callback")
        return [
            setting.value
            for setting, path in placed
            if path[-1] in _CLASS_KEYS and "callbacks" in path[-3:-1]
        ]

    def _placed(self, word: str) -> Iterator[tuple[Setting, list[str]]]:
        """Each setting with its keys, led by the folder's name, which Hydra treats as one."""
        folder = self.path.parent.name
        for setting in self.settings if word in self.text or word in folder else []:
            yield setting, [folder, *(key for key in setting.path if not key.isdigit())]


def _strings(node: yaml.Node, path: tuple[str, ...], document: int, seen: set[int]) -> Iterator[Setting]:
    if isinstance(node, yaml.ScalarNode):
        if path and node.tag != "tag:yaml.org,2002:null":
            text = node.value if node.tag == "tag:yaml.org,2002:str" else ANY
            yield Setting(path, text, node.start_mark.line + 1, document)
    elif id(node) not in seen:
        # Aliases can form a cycle, or a tree of any size.
        seen.add(id(node))
        for index, child in enumerate(node.value):
            if isinstance(node, yaml.MappingNode):
                keys = child[0].value.split(".") if isinstance(child[0].value, str) else ["?"]
                yield from _strings(child[1], (*path, *keys), document, seen)
            else:
                yield from _strings(child, (*path, str(index)), document, seen)
