"""Refuses to resume a run with settings that would make it another search."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from tunefork._core.events import Created
from tunefork._errors import OptionError


def refuse_changes(stored: Created, wanted: Created, seed_given: bool) -> Created:
    """Gives `stored`, which the resumed run keeps, if `wanted` is the same search."""
    changes = list(_space_changes(stored.space, wanted.space))
    compared: dict[str, tuple[Any, Any]] = {
        "metric": (stored.metric, wanted.metric),
        "mode": (stored.mode, wanted.mode),
        "repeats": (stored.repeats, wanted.repeats),
        "the scheduler": (stored.scheduler.get("name"), wanted.scheduler.get("name")),
        "the searcher": (stored.searcher.get("name"), wanted.searcher.get("name")),
        "seed": (stored.seed, wanted.seed if seed_given else stored.seed),
    }
    changes += [
        f"{name} was {old!r} and is now {new!r}" for name, (old, new) in compared.items() if old != new
    ]
    if changes:
        raise OptionError(
            "The run can't be resumed as a different search:\n"
            + "".join(f"  - {change}\n" for change in changes)
            + "Put these back, or start a new experiment under another name."
        )
    return stored


def _space_changes(old: dict[str, dict[str, Any]], new: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            yield f"{name!r} has left the search space"
        elif name not in old:
            yield f"{name!r} is new in the search space"
        # As text, where NaN equals itself.
        elif json.dumps(old[name], sort_keys=True) != json.dumps(new[name], sort_keys=True):
            yield f"{name!r} was {_shown(old[name])} and is now {_shown(new[name])}"


def _shown(described: dict[str, Any]) -> str:
    if described["kind"] == "constant":
        return repr(described["value"])
    details = [f"{k}={v!r}" for k, v in described.items() if k != "kind" and v is not None and v is not False]
    return f"{described['kind']}({', '.join(details)})"
