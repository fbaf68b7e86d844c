"""`tunefork report`."""

from __future__ import annotations

from pathlib import Path

import click

from tunefork._analysis.scores import SCOPES
from tunefork._cli import _reading


@click.command("report")
@_reading.folder_argument
@click.option(
    "--out",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    default="report.html",
    metavar="FILE",
    help="The page to write. Default: report.html.",
)
@_reading.metric_option
@_reading.mode_option
@click.option(
    "--scope",
    type=click.Choice(list(SCOPES)),
    default="last",
    help="What counts: a trial's last finite value (the default), its best at any step, or a mean.",
)
@_reading.by_option
@_reading.ignore_option
def command(
    folder: str,
    out: Path,
    metric: str | None,
    mode: str | None,
    scope: str,
    by: tuple[str, ...],
    ignore: tuple[str, ...],
) -> None:
    """Write one HTML page that shows a run and opens offline."""
    from tunefork._views.figures.study import Study
    from tunefork._views.report.page import render

    with _reading.opened(folder) as experiment:
        study = Study(experiment, metric, mode, scope, _reading.keys(by), _reading.keys(ignore))
        _reading.write_file(out, [render(study)], experiment.path)
