"""What trained a set of weights: a walk from an attempt to the checkpoint it started from, and on back."""

from __future__ import annotations

from tunefork._core.trial import Attempt


def ancestry(attempt: Attempt, step: int) -> list[tuple[Attempt, int]]:
    """The attempts behind the weights that `attempt` had at `step`, oldest first, with the steps each gave."""
    chain = [(attempt, step - attempt.start.step)]
    while attempt.origin is not None and not attempt.unread:
        step, attempt = attempt.origin.clock.step, attempt.origin.attempt
        chain.append((attempt, step - attempt.start.step))
    return chain[::-1]
