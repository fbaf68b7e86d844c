"""The names that a fit has logged so far, and what a missing one means."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunefork._errors import listed, near_matches
from tunefork.lightning._base import from_every_rank
from tunefork.lightning._monitors import Monitor, validates
from tunefork.lightning._user_code import spells_out_log_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedNames:
    """What monitors can read. The sanity check's names are kept apart, because Lightning throws them away."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.real: set[str] = set()
        self.in_sanity_check: set[str] | None = None
        self._for_loggers: set[str] = set()
        self._validated = False

    def __contains__(self, name: str) -> bool:
        return name in self.real or name in (self.in_sanity_check or ())

    def look(self) -> None:
        """Every rank must call this: reading the metrics may sync them."""
        names = set(self._trainer.callback_metrics)
        self._for_loggers |= set(self._trainer.logged_metrics)
        if self._trainer.sanity_checking:
            self.in_sanity_check = names
        else:
            self.real |= names
            self._validated |= self._trainer.validating

    def pool_ranks(self) -> None:
        """Agree on the names, so that all ranks reach one verdict. Every rank must call this."""
        mine = (self.real, self.in_sanity_check or set(), self._for_loggers)
        for real, in_sanity_check, for_loggers in from_every_rank(self._trainer, mine):
            self.real |= real
            self._for_loggers |= for_loggers
            if self.in_sanity_check is not None:
                self.in_sanity_check |= in_sanity_check

    @property
    def awaits_validation(self) -> bool:
        return validates(self._trainer) and not self._validated

    def closest(self, monitor: Monitor) -> str | None:
        names = self.real | (self.in_sanity_check or set())
        if monitor.kind == "report":
            names -= set(monitor.owner._names_due_in_fit.values())
        matches = near_matches(monitor.name, names)
        if "train" in monitor.name.lower():
            matches = [name for name in matches if "train" in name.lower()]
        return matches[0] if matches else None

    def may_come_later(self, name: str) -> bool:
        """Whether the code logs `name` somewhere that has not run yet."""
        return not self._logged_out_of_reach(name) and spells_out_log_of(
            self._trainer, name, validates(self._trainer)
        )

    def describe_missing(self, monitor: Monitor, finding: str) -> str:
        """Who monitors what, the logged names, the closest of them and the fix."""
        names = sorted(self.real | (self.in_sanity_check or set()))
        logged = f"Logged names: {listed(names)}." if names else "Nothing is logged."
        match = self.closest(monitor)
        if monitor.name in self._for_loggers and monitor.name not in self:
            fix = (
                "It is logged per validation step only, which monitors can't see. Log it with on_epoch=True."
            )
        elif match is not None:
            fix = f"Did you mean {match!r}? {monitor.fix(match)}, or log the value as {monitor.name!r}."
        else:
            fix = f'Call self.log("{monitor.name}", value), or use one of the logged names.'
        if not validates(self._trainer) and "val" in monitor.name.lower():
            fix = f"No validation runs: give fit() validation data and define validation_step. Or else: {fix}"
        return f"{monitor.claim}, {finding}. {logged} {fix}"

    def _logged_out_of_reach(self, name: str) -> bool:
        every = self.real | (self.in_sanity_check or set()) | self._for_loggers
        return name in self._for_loggers or any(each.startswith(f"{name}/dataloader_idx_") for each in every)
