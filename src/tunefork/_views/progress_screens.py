"""The three places where progress is drawn: a terminal, a notebook, and a plain log."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, Protocol

from tunefork._views.echo import say
from tunefork._views.progress_table import Layout, ProgressTable

_COLOURS = {"RUNNING": "cyan", "PAUSED": "yellow", "ERROR": "red", "INTERRUPTED": "yellow"}
_LINES_AROUND_TABLE = 7
_EVERY_ROW = 10**6


class Screen(Protocol):
    period: float
    """The fewest seconds between two drawings."""

    def draw(self, table: ProgressTable, now: float, final: bool) -> None: ...


def screen_for(layout: Layout) -> Screen:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return _Notebook()
    if getattr(sys.stdout, "isatty", bool)():
        terminal = _Terminal()
        if terminal.console.is_interactive:
            return terminal
    return _Log(layout)


class _Log:
    def __init__(self, layout: Layout) -> None:
        self.period, self._tables = layout.period, layout.tables

    def draw(self, table: ProgressTable, now: float, final: bool) -> None:
        lines = [" | ".join(filter(None, [table.headline(now, final), "" if final else table.best_line()]))]
        headings, trials, body = table.cells(_EVERY_ROW) if final or self._tables else ([], [], [])
        if body:
            widths = [max(map(len, column)) for column in zip(headings, *body, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in [headings, *body]]
            lines += filter(None, [table.hidden(len(trials))])
        say("\n".join(lines))


class _Terminal:
    period = 1.0

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self.console = Console(highlight=False, markup=False, emoji=False)
        # Standard error may go to a file, and must then stay there.
        self._live = Live(console=self.console, auto_refresh=False, redirect_stderr=sys.stderr.isatty())

    def draw(self, table: ProgressTable, now: float, final: bool) -> None:
        with suppress(OSError):
            self._live.start()
            self._live.update(self._picture(table, now, final), refresh=True)
            if final:
                self._live.stop()

    def _picture(self, table: ProgressTable, now: float, final: bool) -> Any:
        from rich import box
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        most = _EVERY_ROW if final else max(self.console.height - _LINES_AROUND_TABLE, 1)
        headings, trials, body = table.cells(most)
        kept = _columns_that_fit(headings, body, table.spare_columns(trials), self.console.width)
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in kept:
            grid.add_column(Text(headings[column]), justify="left" if column < 2 else "right", no_wrap=True)
        best = table.best()
        for trial, row in zip(trials, body, strict=True):
            cells = [
                Text(row[column], _COLOURS.get(trial.status, "") if column == 1 else "") for column in kept
            ]
            grid.add_row(*cells, style="bold" if best and trial is best[0] else None)
        notes = [table.hidden(len(trials))]
        if len(kept) < len(headings):
            notes.append(f"{len(headings) - len(kept)} more columns need a wider window")
        parts: list[Any] = [grid] if body else []
        if any(notes):
            parts.append(Text("; ".join(filter(None, notes)), "dim"))
        fraction = table.fraction(now)
        if fraction is not None and not final:
            parts.append(ProgressBar(total=1, completed=fraction, width=min(self.console.width, 60)))
            parts.append(Text(""))
        parts.append(Text(table.headline(now, final)))
        if not final and table.best_line():
            parts.append(Text(table.best_line(), "bold"))
        return Group(*parts)


def _columns_that_fit(headings: list[str], body: list[list[str]], spare: list[int], width: int) -> list[int]:
    """Whole columns are left out, `spare` ones first, since a number cut short misleads."""
    widths = [max(map(len, column)) + 2 for column in zip(headings, *body, strict=True)]
    kept = list(range(len(headings)))
    for column in spare:
        if sum(widths[each] for each in kept) - 2 > width:
            kept.remove(column)
    return kept


class _Notebook:
    period = 1.0

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, table: ProgressTable, now: float, final: bool) -> None:
        from html import escape

        headings, trials, body = table.cells(_EVERY_ROW)
        rows = ["".join(f"<th>{escape(heading)}</th>" for heading in headings)]
        rows += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in body]
        fraction = table.fraction(now)
        lines = [table.headline(now, final), "" if final else table.best_line(), table.hidden(len(trials))]
        html = (
            ("" if final or fraction is None else f'<progress value="{fraction:.3f}"></progress>')
            + f"<p>{'<br>'.join(map(escape, filter(None, lines)))}</p>"
            + f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        )
        content = {"text/html": html, "text/plain": lines[0]}
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)
