"""Who monitors which name in a Trainer."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tunefork.lightning._base import package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(eq=False)
class Monitor:
    """One reader of one logged name."""

    kind: Literal["plateau", "stopping", "checkpoint", "filename", "report"]
    name: str
    owner: Any
    """The scheduler's config, or the callback."""
    strict: bool = True
    mode: str | None = None
    due: bool = False
    """The name has been asked for, or never will be: there is no later use to wait for."""
    last_read: Any = field(default=None, repr=False)

    @property
    def who(self) -> str:
        return type(self.owner.scheduler if self.kind == "plateau" else self.owner).__name__

    @property
    def claim(self) -> str:
        verb = {"filename": "names its files after", "report": "reports"}.get(self.kind, "monitors")
        return f"{self.who} {verb} {self.name!r}"

    @property
    def harm(self) -> str:
        return {
            "plateau": "The learning rate can't drop.",
            "stopping": "Training can't stop early.",
            "checkpoint": "No best checkpoint can be saved.",
            "filename": "Every file name will show 0 for it.",
            "report": "The tuner won't get it.",
        }[self.kind]

    def fix(self, name: str) -> str:
        """How to make this monitor read `name`."""
        if self.kind == "plateau":
            return f'Set "monitor": "{name}" in configure_optimizers'
        if self.kind == "filename":
            return f"Write {{{name}}} in its filename"
        if self.kind == "report":
            alias = next(key for key, logged in self.owner._names_due_in_fit.items() if logged == self.name)
            return f'Put "{alias}": "{name}" in its metrics'
        return f'Pass monitor="{name}"'


def gather(trainer: Trainer) -> list[Monitor]:
    """Every monitor of a Trainer whose optimisers are set up."""
    callbacks = package_of(trainer).callbacks
    monitors = [
        Monitor("plateau", config.monitor, config, config.strict, getattr(config.scheduler, "mode", None))
        for config in trainer.lr_scheduler_configs
        if config.reduce_on_plateau and config.monitor is not None
    ]
    each: Any
    for each in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(each, callbacks.EarlyStopping):
            monitors.append(Monitor("stopping", each.monitor, each, each.strict, each.mode))
        elif isinstance(each, callbacks.ModelCheckpoint) and each.save_top_k != 0:
            if each.monitor not in (None, "epoch", "step"):
                # One that saves by step or by time puts off saving, in silence, while the name is missing.
                due = not each.every_n_epochs
                monitors.append(Monitor("checkpoint", each.monitor, each, mode=each.mode, due=due))
            fields = dict.fromkeys(re.findall(r"\{([^{}:]+)[:}]", each.filename or ""))
            monitors += [
                Monitor("filename", name, each, due=each.every_n_epochs in (0, 1))
                for name in fields
                if name not in ("epoch", "step")
            ]
        else:
            names = dict.fromkeys(getattr(each, "_names_due_in_fit", {}).values())
            monitors += [Monitor("report", name, each, due=True) for name in names]
    return monitors


def validates(trainer: Trainer) -> bool:
    """Whether this fit has a validation loop with something in it."""
    batches = trainer.num_val_batches
    return trainer.enable_validation and (not batches or sum(batches) > 0)


def planned_steps(trainer: Trainer, config: Any) -> float:
    """How often Lightning will step a scheduler, at most. The training data must be set up."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else float(trainer.max_epochs or 0)
    batches = float(trainer.num_training_batches)
    if trainer.max_steps != -1 and math.isfinite(batches):
        updates = math.ceil(batches / trainer.accumulate_grad_batches)
        epochs = min(epochs, math.ceil(trainer.max_steps / max(updates, 1)))
    if config.interval == "epoch":
        return epochs // config.frequency if math.isfinite(epochs) else math.inf
    if batches < config.frequency:
        return 0
    return epochs * (batches // config.frequency) if math.isfinite(batches) else math.inf
