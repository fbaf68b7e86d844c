"""Where each trial's results are in the journal, so that its rows can be read without keeping them."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from pathlib import Path

from tunefork._core import events
from tunefork._core.rows import row_of
from tunefork._core.state import State, advance
from tunefork._core.trial import Attempt, Trial
from tunefork._store.journal import JOURNAL, decode
from tunefork._values import Row, flatten


class Ledger:
    def __init__(self, folder: Path, state: State) -> None:
        self._path = folder / JOURNAL
        self._state = state
        self._places: dict[str, list[tuple[Attempt, array[int]]]] = {}
        self._late_checkpoints: dict[int, str] = {}

    def note(self, offset: int, event: events.Event) -> None:
        """Call it for each event, before the next attempt of its trial is applied to the state."""
        if isinstance(event, events.Reported):
            attempt = self._state.trials[event.trial].attempt
            assert attempt
            places = self._places.setdefault(event.trial, [])
            if not places or places[-1][0] is not attempt:
                places.append((attempt, array("q")))
            places[-1][1].append(offset)
        elif isinstance(event, events.CheckpointSaved) and event.checkpoint:
            self._late_checkpoints[self._places[event.trial][-1][1][-1]] = event.checkpoint

    def last_place(self, trial: Trial) -> tuple[Attempt, int] | None:
        """The attempt and step of the row that ends the trial's history."""
        places = self._places.get(trial.trial_id)
        if not places:
            return None
        same_era = [place for place in reversed(places) if place[0].era == places[-1][0].era]
        return max(((attempt, attempt.start.step + len(offsets)) for attempt, offsets in same_era), key=_step)

    def rows(self, trial: Trial, nested: bool = False) -> list[tuple[Attempt, Row]]:
        """The trial's history. A step that was redone stands in its first place, with its newest row."""
        history: dict[tuple[int, int], tuple[Attempt, Row]] = {}
        for attempt, step, row in self._every_row(trial, nested):
            history[attempt.era, step] = attempt, row
        return list(history.values())

    def _every_row(self, trial: Trial, nested: bool) -> Iterator[tuple[Attempt, int, Row]]:
        if trial.trial_id not in self._places:
            return
        with open(self._path, "rb") as file:
            for attempt, offsets in self._places[trial.trial_id]:
                clock = attempt.start.copy()
                for offset in offsets:
                    file.seek(offset)
                    event = decode(file.readline())
                    assert isinstance(event, events.Reported)
                    event.checkpoint = self._late_checkpoints.get(offset, event.checkpoint)
                    advance(clock, event)
                    metrics = event.metrics if nested else flatten(event.metrics)
                    yield attempt, event.step, row_of(event, attempt, clock, metrics)


def _step(place: tuple[Attempt, int]) -> int:
    return place[1]
