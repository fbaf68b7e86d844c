"""Takes up a folder that an earlier driver left."""

from __future__ import annotations

from collections.abc import Callable

from tunefork._core import events
from tunefork._core.engine import Engine, Retake
from tunefork._store.folder import Folder


def resume(
    engine: Engine,
    folder: Folder,
    now: Callable[[], float],
    unfinished: Retake = "resume",
    errored: Retake = "skip",
    heard: int = 0,
) -> None:
    """Replay the journal and begin a new run. The searcher has already heard the first `heard` events."""

    def replay(event: events.Event) -> None:
        engine.proposals.muted = folder.count < heard
        engine.replay(event)

    damage = folder.reopen(replay)
    engine.proposals.muted = False
    crashed = engine.state.end is None
    folder.repair(everything=crashed or damage is not None)
    if damage:
        engine.warn("journal", damage)
    # Before retention gets its turn, which could delete the checkpoint to fall back on.
    for saved in folder.missing_checkpoints():
        owner = saved.attempt.trial
        if saved.users:
            text = f"{owner.folder}/{saved.name} is missing, so training goes on from an earlier checkpoint."
            engine.warn("checkpoint", text, owner)
        engine.record(events.CheckpointDeleted(owner.trial_id, saved.name))
    engine.begin(now())
    engine.take_up(unfinished, errored)
