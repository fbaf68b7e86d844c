"""A scheduler's answers. They are values, and the journal records them as they are."""

from __future__ import annotations

from typing import Any, TypeAlias

from msgspec import Struct


class _Decision(Struct, frozen=True, omit_defaults=True, tag_field="do"):
    pass


class Continue(_Decision, frozen=True, tag="continue"):
    """Go on training; for a paused trial, resume. `checkpoint` asks a class trainable to save first."""

    checkpoint: bool = False


class Stop(_Decision, frozen=True, tag="stop"):
    """End the trial for good. `early` is False where it has had its full training."""

    reason: str = ""
    early: bool = True


class Pause(_Decision, frozen=True, tag="pause"):
    """Free the trial's slot. It resumes from its latest checkpoint, redoing any steps after that."""


class Restart(_Decision, frozen=True, tag="restart"):
    """Go on in a new process with `config`, from the latest checkpoint of `donor` or of the trial itself.

    With `pause`, the trial waits for its turn instead of starting at once.
    """

    config: dict[str, Any]
    donor: str | None = None
    pause: bool = False
    pickled: str | None = None
    """Set in the journal alone, where JSON can't hold the config."""


Decision: TypeAlias = Continue | Stop | Pause | Restart
