"""What a tuner is measured on: a space, a source of learning curves, a budget and a scale of regret."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Train = Callable[[dict[str, Any]], Iterator[float]]
DIVERGED = 1000.0


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    integer: bool = False

    def unit(self, value: float) -> float:
        if self.log:
            return float(np.log(value / self.low) / np.log(self.high / self.low))
        pad = 0.5 if self.integer else 0.0
        return (value - self.low + pad) / (self.high - self.low + 2 * pad)


@dataclass(frozen=True)
class Task:
    """`start` gives one run its training function. Regret is 0 at `best` and 1 at `typical`."""

    name: str
    space: dict[str, Range | list[str]]
    start: Callable[[], Train]
    best: float
    typical: float
    mode: str = "min"
    max_t: int = 50
    budget: int = 1000
    workers: int = 1

    def seed(self, run: int) -> int:
        return zlib.crc32(f"{self.name}/{run}".encode()) >> 1

    def regret(self, seen: list[float]) -> Floats:
        """The regret after each epoch of the budget, from the values in the order they were reported."""
        if len(seen) < self.budget:
            raise ValueError(f"{self.name}: the tuner spent {len(seen)} of {self.budget} epochs")
        gaps = (np.array(seen[: self.budget]) - self.best) / (self.typical - self.best)
        return np.minimum(1.0, np.minimum.accumulate(gaps))


@dataclass(frozen=True)
class Table:
    name: str
    space: dict[str, Range]
    unit: Floats
    loss: Floats
    measured: bool

    def start(self) -> Train:
        """Each config gets the curve of the nearest row that this run has not used."""
        used = np.zeros(len(self.unit), dtype=bool)

        def train(config: dict[str, Any]) -> Iterator[float]:
            point = np.array([axis.unit(config[name]) for name, axis in self.space.items()])
            row = int(np.argmin(np.where(used, np.inf, ((self.unit - point) ** 2).sum(axis=1))))
            used[row] = True
            return iter(self.loss[row].tolist())

        return train

    def task(self) -> Task:
        bests = self.loss.min(axis=1)
        return Task(self.name, dict(self.space), self.start, float(bests.min()), float(np.median(bests)))


def read_tables(folder: Path) -> list[Table]:
    """The tables in name order, in which the even ones are the half that constants were chosen on."""
    return [_read_table(path) for path in sorted(folder.glob("*.npz"))]


def _read_table(path: Path) -> Table:
    with np.load(path, allow_pickle=False) as data:
        axes = zip(data["names"], data["low"], data["high"], data["log"], data["is_int"], strict=True)
        space = {str(n): Range(float(lo), float(hi), bool(log), bool(i)) for n, lo, hi, log, i in axes}
        loss = data["loss"].astype(float)
        loss = np.where(np.isfinite(loss) & (loss <= DIVERGED), loss, DIVERGED)
        return Table(path.stem, space, data["unit"].astype(float), loss, str(data["kind"]) == "measured")
