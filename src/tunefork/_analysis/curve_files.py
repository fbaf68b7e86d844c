"""Mean curves as CSV: one table, or one file for each arrangement."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from tunefork._analysis.curves import Curve, Curves
from tunefork._analysis.wording import csv_cell, shown

_LONGEST_NAME = 120


def table_text(curves: Curves) -> Iterator[str]:
    """The table, an arrangement at a time."""
    yield _line(curves.header()) + "\n"
    for curve in curves.curves:
        config = _line([*curve.arrangement.config.values(), 0])[:-1]
        yield "".join(f"{config}{_numbers(row)}\n" for row in curves.rows(curve))


def split_texts(curves: Curves) -> Iterator[tuple[str, str]]:
    """For each arrangement, a file name and the text of a `progress.csv` whose cells are means."""
    taken: set[str] = set()
    for curve in curves.curves:
        if not curve.xs:
            continue
        stem = name = _stem(curve)
        copies = 1
        while name.lower() in taken:
            copies += 1
            name = f"{stem}-{copies}"
        taken.add(name.lower())
        header = _in_file_order([*curves.metrics, curves.x], curve)
        columns = [
            curve.xs if key == curves.x else [summary.mean for summary in curve.summaries(key)]
            for key in header
        ]
        rows = [row for row in zip(*columns, strict=True) if sum(cell == cell for cell in row) > 1]
        yield f"{name}.csv", "\n".join([_line(header), *map(_numbers, rows), ""])


def _in_file_order(names: list[str], curve: Curve) -> list[str]:
    """The order of a trial's own `progress.csv`, with the columns that it lacks at the end."""
    order: list[str] = []
    for trial in curve.arrangement.trials:
        path = trial.folder / "progress.csv" if trial.folder else None
        if path and path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                order = [name.strip('"') for name in file.readline(1 << 20).strip().split(",")]
            if set(order) & set(names):
                break
    position = {name: index for index, name in enumerate(order)}
    return sorted(names, key=lambda name: position.get(name, len(order)))


def _stem(curve: Curve) -> str:
    text = ",".join(f"{key}={shown(value, 30)}" for key, value in curve.arrangement.config.items())
    return re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)[:_LONGEST_NAME].lstrip(".-") or "mean"


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(csv_cell, cells))
    return text.getvalue().removesuffix("\r\n")


def _numbers(cells: Sequence[float]) -> str:
    return ",".join([repr(cell) if cell == cell else "" for cell in cells])
