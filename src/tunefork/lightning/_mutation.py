"""Making a changed config count after a checkpoint has put the old optimiser settings back.

Which config key feeds which setting is the user's business. So compare outcomes: what
`configure_optimizers` built in this attempt, against what it built in the attempt that saved the checkpoint.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Settings = dict[str, dict[str, Any]]


def settings_of(trainer: Trainer) -> Settings:
    """The numbers in each parameter group and scheduler, as values that any `torch.load` accepts."""
    return {
        place: {key: plain for key, value in values.items() if (plain := _plain(value)) is not None}
        for place, values in _places(trainer)
    }


def apply_changes(trainer: Trainer, built_then: Settings, saved: Settings, built_now: Settings) -> None:
    """Give the restored optimisers and schedulers each setting that differs between the two builds."""
    restored = settings_of(trainer)
    for place, values in _places(trainer):
        then, now = built_then.get(place, {}), built_now.get(place, {})
        for key in then.keys() & now.keys() & restored[place].keys():
            value = restored[place][key]
            # A value other than the saved one was set by the user's own code while loading.
            if value != saved.get(place, {}).get(key):
                continue
            if key == "lr":
                base = "initial_lr" if "initial_lr" in then and "initial_lr" in now else "lr"
                if then[base] != now[base]:
                    _set(values, key, _rescaled(trainer, values, then[base], now[base]))
            elif then[key] != now[key] and value == then[key]:
                _set(values, key, now[key])
    for _, scheduler in _schedulers(trainer):
        if hasattr(scheduler, "_last_lr"):
            scheduler._last_lr = [_plain(group["lr"]) for group in scheduler.optimizer.param_groups]


def _rescaled(trainer: Trainer, group: dict[str, Any], old_base: float, new_base: float) -> float:
    """The rate at the same point of its schedule, had it started from `new_base`."""
    rate, anchor, floor = float(group["lr"]), 0.0, 0.0
    for _, scheduler in _schedulers(trainer):
        for index, each in enumerate(scheduler.optimizer.param_groups):
            if each is group:
                # A cosine decays towards eta_min, not towards zero.
                if getattr(scheduler, "last_epoch", 0) > 0:
                    anchor = getattr(scheduler, "eta_min", anchor)
                floor = (getattr(scheduler, "min_lrs", [])[index:] or [floor])[0]
    if rate == old_base or old_base == anchor:
        return new_base
    return max(anchor + (rate - anchor) / (old_base - anchor) * (new_base - anchor), min(floor, new_base))


def _places(trainer: Trainer) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, optimizer in enumerate(trainer.optimizers):
        for number, group in enumerate(optimizer.param_groups):
            yield f"{type(optimizer).__name__} {index}.{number}", group
    for place, scheduler in _schedulers(trainer):
        yield place, vars(scheduler)


def _schedulers(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    found: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
    for index, scheduler in enumerate(found):
        found.extend(getattr(scheduler, "_schedulers", ()))
        yield f"{type(scheduler).__name__} {index}", scheduler


def _plain(value: Any) -> Any:
    if isinstance(value, torch.nn.Parameter):
        return None
    if isinstance(value, torch.Tensor):
        return value.item() if value.ndim == 0 else None
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (list, tuple)) and value and _plain(value[0]) is not None:
        items = [_plain(item) for item in value]
        return None if None in items else tuple(items) if isinstance(value, tuple) else items
    if (
        isinstance(value, Mapping)
        and value
        and all(type(each) is int for pair in value.items() for each in pair)
    ):
        return dict(value)  # MultiStepLR's milestones
    return None


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(values[key], torch.Tensor):
        values[key].fill_(value)
    else:
        values[key] = type(values[key])(value) if isinstance(value, (dict, list)) else value
