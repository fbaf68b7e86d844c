"""Holds each monitored name in a file against the logged ones, and words the mismatches."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork._check.configs import Config
from tunefork._check.models import Models, Watched
from tunefork._check.monitors import monitors_in
from tunefork._check.names import ANY, in_template, is_logged
from tunefork._check.program import Source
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
        if _IGNORE.search(lines[monitor.node.lineno - 1]):
            continue
        line, cell = source.place(monitor.node.lineno)
        asks = (f"{cell}: " if cell else "") + _ASKS[monitor.kind].format(monitor.who)
        for names, watched in models.of_monitor(monitor):
            if not any(is_logged(name, watched.logged) for name in names):
                yield from (_finding(shown, line, asks, name, watched) for name in names)


def in_config(models: Models, config: Config, shown: str) -> Iterator[Finding]:
    lines = config.text.splitlines()
    for setting, owner in config.monitors():
        if _IGNORE.search("".join(lines[setting.line - 1 : setting.line])):
            continue
        value = config.resolved(setting)
        watched = models.of_config(config)
        asks = _ASKS[setting.key].format(owner or "this config")
        for name in in_template(value) if setting.key == "filename" else [value]:
            if name not in ("", "None") and ANY not in name and not is_logged(name, watched.logged):
                yield _finding(shown, setting.line, asks, name, watched)


def _finding(file: str, line: int, asks: str, name: str, watched: Watched) -> Finding:
    logged = sorted(pattern.replace(ANY, "*") for pattern in watched.logged)
    exact = [pattern for pattern in watched.logged if ANY not in pattern]
    models = [model.name for model in watched.models]
    subject = f"{models[0]} logs" if len(models) == 1 else f"the models ({listed(models, 3)}) log"
    message = f"{asks} {name!r}, but {subject} " + (f"only: {listed(logged, 12)}." if logged else "nothing.")
    stem = re.sub(r"_(step|epoch)$", "", name)
    suggestion = stem if stem in exact else next(iter(near_matches(name, exact)), None)
    if suggestion == stem:
        message += f" Did you mean {stem!r}? The suffix is added only with on_step=True and on_epoch=True."
    elif suggestion:
        message += f" Did you mean {suggestion!r}? Use that name, or log the value as {name!r}."
    else:
        message += f" Log it with self.log({name!r}, ...){', or use one of those' if logged else ''}."
    return Finding(file, line, name, suggestion, logged, " ".join(message.splitlines()))
