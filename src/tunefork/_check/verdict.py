"""Holds each monitored name in a file against the logged ones, and words the mismatches."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork._check.configs import Config
from tunefork._check.models import Models, Watched
from tunefork._check.monitors import monitors_in
from tunefork._check.names import ANY, in_template, is_added_to_results, is_logged
from tunefork._check.program import Source
from tunefork._check.tuners import objectives_in
from tunefork._errors import listed, near_matches

_IGNORE = re.compile(r"#\s*tunefork:\s*ignore\b")
_ASKS = {"monitor": "{} monitors", "filename": "{}'s filename uses", "metrics": "{} reports"}


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    name: str
    suggestion: str | None
    logged: list[str]
    message: str


def in_source(models: Models, source: Source, shown: str) -> Iterator[Finding]:
    lines = source.text.split("\n")
    for monitor in monitors_in(models.resolver, source):
        numbers = (monitor.node.lineno, monitor.maker.lineno, monitor.maker.end_lineno)
        if any(number and _IGNORE.search(lines[number - 1]) for number in numbers):
            continue
        line, cell = source.place(monitor.node.lineno)
        asks = cell + _ASKS[monitor.kind].format(monitor.who)
        for names, watched in models.of_monitor(monitor):
            supplied = monitor.kind == "metrics" and any(map(is_added_to_results, names))
            if not supplied and not any(is_logged(name, watched.logged) for name in names):
                yield from (_not_logged(shown, line, asks, name, watched) for name in names)
    for objective in objectives_in(models, source):
        found = any(is_added_to_results(n) or is_logged(n, objective.reported) for n in objective.names)
        if not found and not _IGNORE.search(lines[objective.node.lineno - 1]):
            line, cell = source.place(objective.node.lineno)
            asks = f"{cell}{objective.who} optimises"
            yield from (
                _not_reported(shown, line, asks, name, objective.reported) for name in objective.names
            )


def in_config(models: Models, config: Config, shown: str) -> Iterator[Finding]:
    lines = config.text.splitlines()
    monitors = list(config.monitors())
    if not monitors:
        return
    watched = models.of_config(config)
    for setting, owner in monitors:
        if _IGNORE.search("".join(lines[setting.line - 1 : setting.line])):
            continue
        value = config.resolved(setting)
        asks = _ASKS[setting.key].format(owner or "this config")
        for name in in_template(value) if setting.key == "filename" else [value]:
            if name not in ("", "None") and ANY not in name and not is_logged(name, watched.logged):
                yield _not_logged(shown, setting.line, asks, name, watched)


def _not_logged(file: str, line: int, asks: str, name: str, watched: Watched) -> Finding:
    logged = sorted(pattern.replace(ANY, "*") for pattern in watched.logged)
    exact = [pattern for pattern in watched.logged if ANY not in pattern]
    models = [model.name for model in watched.models]
    subject = f"{models[0]} logs" if len(models) == 1 else f"the models ({listed(models, 3)}) log"
    message = f"{asks} {name!r}, but {subject} " + (f"only: {listed(logged, 12)}." if logged else "nothing.")
    stem = re.sub(r"_(step|epoch)$", "", name)
    suggestion = stem if stem in exact else next(iter(near_matches(name, exact)), None)
    if suggestion == stem != name:
        message += f" Did you mean {stem!r}? The suffix is added only with on_step=True and on_epoch=True."
    elif suggestion:
        message += f" Did you mean {suggestion!r}? Use that name, or log the value as {name!r}."
    else:
        message += f" Log it with self.log({name!r}, ...){', or use one of those' if logged else ''}."
    return Finding(file, line, name, suggestion, logged, " ".join(message.splitlines()))


def _not_reported(file: str, line: int, asks: str, name: str, patterns: set[str]) -> Finding:
    reported = sorted(
        each.replace(ANY, "*")
        for each in patterns
        if not each.endswith(f"/{ANY}") or each[:-2] not in patterns
    )
    suggestion = next(iter(near_matches(name, [each for each in patterns if ANY not in each])), None)
    message = f"{asks} {name!r}, but the trials report " + (
        f"only: {listed(reported, 12)}." if reported else "nothing."
    )
    message += f" Did you mean {suggestion!r}? Use that name" if suggestion else " Use a reported name"
    message += f", or make {name!r} a key of the Tune callback's metrics."
    return Finding(file, line, name, suggestion, reported, " ".join(message.splitlines()))
