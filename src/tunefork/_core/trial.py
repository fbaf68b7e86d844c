"""Trials, their attempts and their checkpoints, as the fold over the journal leaves them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tunefork._core.decisions import Decision, Stop
from tunefork._values import Config, Row

Status: TypeAlias = Literal["PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR", "INTERRUPTED"]


@dataclass(slots=True)
class Clock:
    """How much training is in a set of weights. It travels with a checkpoint."""

    step: int = 0
    seconds: float = 0.0
    timesteps: float | None = None
    episodes: float | None = None

    def copy(self) -> Clock:
        return Clock(self.step, self.seconds, self.timesteps, self.episodes)


@dataclass(slots=True, eq=False)
class Attempt:
    """One stretch of a trial in one process."""

    trial: Trial = field(repr=False)
    config: Config
    origin: Saved | None
    era: int
    """How often the trial had been restarted by a scheduler. Within an era, a step seen twice is redone."""
    started: float
    threads: int
    start: Clock
    clock: Clock
    process: tuple[int, str, str] | None = None
    unread: bool = False
    """Whether it left `origin` unread, and so trained new weights."""


@dataclass(slots=True, eq=False)
class Saved:
    """A checkpoint."""

    name: str
    attempt: Attempt = field(repr=False)
    clock: Clock
    metrics: Row
    """Flat; emptied once the checkpoint is deleted."""
    users: int = 0
    """How many trials and running attempts would start, or have started, from it."""
    deleted: bool = False


@dataclass(slots=True, eq=False)
class Trial:
    """One member of the search. Schedulers read it and never change it."""

    trial_id: str
    index: int
    config: Config
    seed: int
    name: str
    tag: str
    folder: str
    group: str | None
    status: Status = "PENDING"
    latest: Row = field(default_factory=dict)
    """The newest value of each metric, by flat name."""
    latest_config: Config | None = None
    """The config behind the latest result. An exploit's config shows here only once it has trained a step."""
    can_pause: bool = False
    """Whether the latest step has a checkpoint, or the trainable can save one on demand."""
    checkpointed: bool = False
    """Whether the latest step has a checkpoint already."""
    origin: Saved | None = None
    """Where its next attempt would start: its latest checkpoint, or one that it has just taken over."""
    attempt: Attempt | None = None
    checkpoints: list[Saved] = field(default_factory=list)
    """Those not deleted, oldest first."""
    checkpoint_count: int = 0
    row_count: int = 0
    era: int = 0
    furthest: int = 0
    """The highest step of this era. Steps up to it are being redone."""
    decision: Decision | None = None
    """Takes effect when the running attempt has ended."""
    owed: Decision | None = None
    """A decision at step `furthest` that waits for a checkpoint. It is given again if that step is redone."""
    failures: int = 0
    seconds: float = 0.0
    """The wall time of its attempts since the last failure, not counting a running or interrupted one."""
    error: str | None = None
    stop: Stop | None = None
    """The decision that ended it, if one did."""

    @property
    def step(self) -> int:
        """The latest `training_iteration`."""
        return self.attempt.clock.step if self.attempt else 0

    @property
    def ended(self) -> bool:
        return self.status in ("TERMINATED", "ERROR")
