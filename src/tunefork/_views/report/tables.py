"""The page's tables, and the CSV files that it offers."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunefork._analysis.arrangements import differing_keys
from tunefork._analysis.failures import exception_line
from tunefork._analysis.scores import STEP
from tunefork._analysis.wording import csv_cell, printable, settings, shown, strict_json
from tunefork._values import finite, flatten, is_number, to_plain
from tunefork._views.figures.kept import SECONDS, KeptTrial
from tunefork._views.figures.study import Study

_KEYS_SHOWN = 30
_METRICS_SHOWN = 6
_PLACES_SHOWN = 10
_LARGEST_DOWNLOAD = 1_500_000
_LONGEST_ERROR = 6000
_ALL_ERRORS = 1_500_000


@dataclass(frozen=True)
class Download:
    name: str
    title: str
    text: str | None
    """None where it would make the page too large."""
    instead: str = ""


class TrialTable:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._scores = {score.trial: score.value for score in study.standing}
        self._ranks = {trial: rank for rank, trial in enumerate(study.leaders, 1)}
        self._trials = sorted(study.trials, key=lambda trial: self._ranks.get(trial, len(self._ranks) + 1))
        others = dict.fromkeys(name for trial in self._trials for name in trial.latest())
        self._metrics = list(others)[:_METRICS_SHOWN]

    def data(self) -> dict[str, Any]:
        """For the page's script. A cell is its text, then its number if it has one."""
        keys = self._study.keys[:_KEYS_SHOWN]
        failed = sum(bool(trial.error) for trial in self._trials)
        longest = max(min(_LONGEST_ERROR, _ALL_ERRORS // max(failed, 1)), 300)
        rows = [
            {
                "cells": [
                    _cell(value, 6 if at == 2 else 4) for at, value in enumerate(self._row(trial, keys))
                ],
                "status": _status(trial),
                "note": shown(_note(trial), 300),
                "error": _tail(printable(trial.error or ""), longest),
            }
            for trial in self._trials
        ]
        return {"columns": [shown(name, 80) for name in self._header(keys, "")], "rows": rows}

    def notes(self) -> list[str]:
        hidden = len(self._study.keys) - _KEYS_SHOWN
        notes = [f"{hidden:,} more parameters differ between trials; the CSV has them."] if hidden > 0 else []
        if self._scores and self._study.best.repeats:
            notes.append(
                "First is the best trial of the best arrangement. The others follow by their own scores."
            )
        return notes

    def download(self) -> Download:
        keys = self._study.keys
        rows = ([*self._row(trial, keys), _note(trial)] for trial in self._trials)
        text = _csv([*self._header(keys, "config/"), "note"], rows, 2 * _LARGEST_DOWNLOAD)
        return Download("trials.csv", "Trials", text, "tunefork status DIR --json")

    def _header(self, keys: Sequence[str], prefix: str) -> list[str]:
        score = [self._study.metric] if self._study.metric else []
        taken = {*score, *self._metrics, "rank", "trial_id", "status", "results", "seconds"}
        names = [f"config/{key}" if key in taken else prefix + key for key in keys]
        return ["rank", "trial_id", *score, "status", *names, "results", "seconds", *self._metrics]

    def _row(self, trial: KeptTrial, keys: Sequence[str]) -> list[Any]:
        score = []
        if metric := self._study.metric:
            last = next((value for value in reversed(trial.column(metric)) if value is not None), None)
            score = [self._scores.get(trial, last)]
        seconds = sum(finite(value) or 0 for value in trial.column(SECONDS))
        return [
            self._ranks.get(trial),
            trial.trial_id,
            *score,
            _status(trial),
            *map(self._study.configs[trial].get, keys),
            trial.row_count(),
            float(f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}") or None,
            *map(trial.latest().get, self._metrics),
        ]


def ranking_table(study: Study) -> list[list[str]]:
    rows = [["", "arrangement", "mean", "95% interval", "n"]]
    for number, place in enumerate(study.ranking.places[:_PLACES_SHOWN], 1):
        mean, _, n, low, high = place.summary
        interval = f"{low:.4g} to {high:.4g}" if n > 1 else ""
        rows.append([str(number), settings(place.config) or "all trials", f"{mean:.6g}", interval, str(n)])
    return rows


def schedule_table(study: Study) -> list[list[str]]:
    segments = study.schedule.segments
    configs = [flatten(to_plain(segment.config)) for segment in segments]
    keys = (differing_keys(configs) or study.keys)[:_KEYS_SHOWN]
    return [["steps", "run by", *keys]] + [
        [
            f"{s.first_step}–{s.last_step or ''}",
            s.trial_id or "unknown",
            *(shown(config.get(k)) for k in keys),
        ]
        for s, config in zip(segments, configs, strict=True)
    ]


def curve_downloads(study: Study) -> Iterator[Download]:
    if not study.metric or not study.has_values:
        return
    rows = (
        (trial.trial_id, step, value)
        for trial in study.trials
        for step, value in zip(trial.steps(), trial.column(study.metric), strict=True)
        if value is not None
    )
    text = _csv(["trial_id", STEP, study.metric], rows, _LARGEST_DOWNLOAD)
    yield Download("curves.csv", "Learning curves", text, "tunefork.load(DIR).history()")
    if study.has_repeats:
        means = study.means
        cells = (
            [*curve.arrangement.config.values(), *(None if cell != cell else cell for cell in row)]
            for curve in means.curves
            for row in means.rows(curve)
        )
        text = _csv(means.header(), cells, _LARGEST_DOWNLOAD)
        yield Download("mean-curves.csv", "Mean curves", text, "tunefork mean DIR")
    if study.is_pbt and study.standing and study.schedule.segments:
        yield Download("schedule.csv", "Schedule", study.schedule.to_csv())


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]], largest: int) -> str | None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(csv_cell, header))
    for row in rows:
        writer.writerow(map(csv_cell, row))
        if text.tell() > largest:
            return None
    return text.getvalue()


def _cell(value: Any, digits: int) -> list[Any]:
    if value is None:
        return [""]
    if isinstance(value, float):
        return [f"{value:.{digits if abs(value) < 1000 else 6}g}", finite(value)]
    text = shown(strict_json(value, None) if isinstance(value, list) else value, 120)
    return [text, finite(value)] if is_number(value) else [text]


def _status(trial: KeptTrial) -> str:
    if trial.status == "TERMINATED":
        return "stopped" if trial.stopped_early else "finished"
    return "failed" if trial.status == "ERROR" else trial.status.lower()


def _note(trial: KeptTrial) -> str:
    if trial.error:
        return exception_line(trial.error)
    return (trial.stop_reason or "") if trial.stopped_early else ""


def _tail(error: str, longest: int) -> str:
    if len(error) <= longest:
        return error
    return f"[The start is left out. The whole is in the trial's error.txt.]\n…{error[-longest:]}"
