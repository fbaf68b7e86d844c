"""Hints from the user's compiled methods about what may still happen in a run.

A name that is logged only from the tenth epoch on looks, after the first, just like a typo. These hints
only ever make the guard wait; they never raise an alarm.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LIBRARIES = ("builtins", "lightning", "pytorch_lightning", "torch", "tunefork")


def spells_out_log_of(trainer: Trainer, name: str, validating: bool) -> bool:
    """Whether a method that can run in this fit both logs and holds `name` as a literal."""
    spellings = {name, name.removesuffix("_epoch"), name.removesuffix("_step")}
    for method, code in _methods(trainer):
        runs = "test" not in method and "predict" not in method if validating else "train" in method
        if runs and {"log", "log_dict"} & set(code.co_names) and spellings & set(_literals(code.co_consts)):
            return True
    return False


def may_step_a_scheduler(trainer: Trainer) -> bool:
    """Whether some method mentions both a scheduler and `step`."""
    return any(
        "step" in code.co_names and any("sch" in word.lower() for word in code.co_names + code.co_varnames)
        for _, code in _methods(trainer)
    )


def _methods(trainer: Trainer) -> Iterator[tuple[str, CodeType]]:
    for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
        for cls in type(owner).__mro__:
            if cls.__module__.partition(".")[0] not in _LIBRARIES:
                for name, member in vars(cls).items():
                    if inspect.isfunction(member) and not name.startswith(("configure_", "__")):
                        yield name, getattr(inspect.unwrap(member), "__code__", member.__code__)


def _literals(constants: tuple[object, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _literals(constant)
