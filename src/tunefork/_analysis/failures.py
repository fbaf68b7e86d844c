"""The cause in a traceback, and failed trials grouped by it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tunefork._analysis.wording import printable
from tunefork._store.record import TrialRecord

_RAISED = re.compile(r"[A-Za-z_][\w.]*(\([\w.]+\))?(: .*|:)?")
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\b[0-9a-f]{5,}(_\d+)?\b|[-+]?\d[\d.]*(e[-+]?\d+)?( ?[KMG]i?B)?")


def exception_line(error: str) -> str:
    """`ValueError: boom` from a traceback, or the first line of any other account of a failure."""
    lines = [line.rstrip() for line in printable(error).splitlines() if line.strip()]
    frames = [number for number, line in enumerate(lines) if line.lstrip().startswith('File "')]
    for line in lines[frames[-1] :] if frames else ():
        if _RAISED.fullmatch(line):
            return line
    return next((line.strip() for line in lines if not line.startswith("Failure # ")), "")


def by_cause(trials: Iterable[TrialRecord]) -> list[tuple[str, list[TrialRecord]]]:
    """Failed trials, commonest cause first. Messages that differ only in numbers are one cause."""
    causes: dict[str, tuple[str, list[TrialRecord]]] = {}
    for trial in trials:
        if trial.status == "ERROR":
            line = exception_line(trial.error or "")
            causes.setdefault(_PARTICULARS.sub("#", line), (line, []))[1].append(trial)
    return sorted(causes.values(), key=lambda cause: -len(cause[1]))
