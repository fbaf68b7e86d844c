"""Finds monitored names that Lightning code never logs, from the source alone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunefork._check import files
from tunefork._check.models import Models
from tunefork._check.program import Program
from tunefork._check.verdict import Finding, in_config, in_source
from tunefork._errors import OptionError

__all__ = ["Finding", "Outcome", "Skipped", "check"]


@dataclass(frozen=True)
class Skipped:
    file: str
    line: int
    message: str


@dataclass
class Outcome:
    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def check(paths: Sequence[Path], exclude: Sequence[str] = ()) -> Outcome:
    """Check the monitors in `paths`. The rest of their project is read only for what it defines and logs."""
    outcome = Outcome()
    targets: dict[Path | None, dict[Path, Path]] = {}
    context: dict[Path | None, list[Path]] = {}
    seen: set[Path] = set()
    for given in paths:
        if not os.path.exists(given):
            raise OptionError(f"{given} does not exist. Give Python files, notebooks, YAML files or folders.")
        root = files.project_root(_absolute(given))
        if root not in context:
            context[root] = list(files.walk(root)) if root else []
        if root is None and not given.is_dir():
            context[root] += files.neighbours(_absolute(given))
        for path in files.walk(given) if given.is_dir() else [given]:
            absolute = _absolute(path)
            if path.suffix not in files.SUFFIXES:
                outcome.skipped.append(Skipped(str(path), 1, "not a Python file, a notebook or a YAML file"))
            elif absolute not in seen:
                seen.add(absolute)
                context[root].append(absolute)
                if not files.is_excluded(path, exclude):
                    targets.setdefault(root, {})[absolute] = path
    if not seen and not outcome.skipped:
        raise OptionError(f"there is no Python file, notebook or YAML file in {', '.join(map(str, paths))}.")
    for root, shown in targets.items():
        models = Models(Program(context[root]))
        for absolute, path in shown.items():
            _check_file(models, absolute, str(path), path in paths, outcome)
    return outcome


def _check_file(models: Models, path: Path, shown: str, named: bool, outcome: Outcome) -> None:
    config = models.program.configs.get(path)
    source = models.program.sources.get(path)
    findings: list[Finding] = []
    problems: list[files.Unreadable] = []
    try:
        if source:
            problems = source.problems
            source.parsed()
            findings += in_source(models, source, shown)
        # A folder may hold YAML templates of other tools, which need not parse.
        elif config and (named or "monitor" in config.text or "filename" in config.text):
            problems = config.problems
            findings += in_config(models, config, shown) if config.settings else []
        elif config and not config.text:
            problems = config.problems
    except RecursionError:
        problems.append(files.Unreadable("nested too deeply"))
    unique = {(finding.line, finding.message): finding for finding in findings}
    outcome.findings += [unique[key] for key in sorted(unique)]
    outcome.skipped += [Skipped(shown, problem.line, str(problem)) for problem in problems]
    outcome.files += not problems or bool(source and source.text and path.suffix == ".ipynb")


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
