"""Showing each time that a plateau scheduler lowers the learning rate."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class RateDrops:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._last: dict[int, tuple[int, list[float]]] = {}

    def show_new(self) -> None:
        """Show the drops since the last call. A wrapper set on a scheduler would end up in checkpoints."""
        for index, config in enumerate(self._trainer.lr_scheduler_configs):
            scheduler: Any = config.scheduler
            if not hasattr(scheduler, "num_bad_epochs"):
                continue
            steps = getattr(scheduler, "last_epoch", 0)
            rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
            steps_before, rates_before = self._last.get(index, (steps, rates))
            self._last[index] = (steps, rates)
            if steps != steps_before and scheduler.num_bad_epochs == 0:
                pairs = zip(rates_before, rates, strict=False)
                self._show(scheduler, [f"from {old:.3g} to {new:.3g}" for old, new in pairs if new < old])

    def _show(self, scheduler: object, drops: list[str]) -> None:
        trainer = self._trainer
        if not drops or not trainer.is_global_zero:
            return
        change = ", ".join(dict.fromkeys(drops))
        trainer.lightning_module.print(
            f"Epoch {trainer.current_epoch}: {type(scheduler).__name__} lowered the learning rate {change}."
        )
        sys.stdout.flush()
