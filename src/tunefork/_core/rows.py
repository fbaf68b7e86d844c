"""A result as a row in Ray Tune's shape: the metrics, then the columns that the tuner adds."""

from __future__ import annotations

import time
from functools import lru_cache

from tunefork._core.decisions import Stop
from tunefork._core.events import Reported
from tunefork._core.trial import Attempt, Clock
from tunefork._values import Row


def row_of(event: Reported, attempt: Attempt, clock: Clock, metrics: Row) -> Row:
    """`metrics`, flat or nested, with the tuner's columns; `clock` is the attempt's after this result.

    A trainable's own `training_iteration`, `done` or totals stand, as they do in Ray Tune.
    """
    pid, hostname, address = attempt.process or event.process or (0, "", "")
    start = attempt.start
    row = {
        **metrics,
        "timestamp": int(event.time),
        "checkpoint_dir_name": event.checkpoint,
        "done": isinstance(event.decision, Stop) or metrics.get("done", False),
        "training_iteration": metrics.get("training_iteration", event.step),
        "trial_id": event.trial,
        "date": date_of(int(event.time)),
        "time_this_iter_s": event.seconds,
        "time_total_s": metrics.get("time_total_s", clock.seconds),
        "pid": pid,
        "hostname": hostname,
        "node_ip": address,
        "time_since_restore": clock.seconds - start.seconds,
        "iterations_since_restore": event.step - start.step,
    }
    if event.checkpoint:
        row["should_checkpoint"] = True
    if clock.timesteps is not None:
        row.setdefault("timesteps_total", clock.timesteps)
        row["timesteps_since_restore"] = clock.timesteps - (start.timesteps or 0)
    if clock.episodes is not None:
        row.setdefault("episodes_total", clock.episodes)
    return row


@lru_cache(maxsize=64)
def date_of(second: int) -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(second))
