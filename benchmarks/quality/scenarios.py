"""Tasks of the kinds on which the tables' protocol is silent."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from quality.tasks import Range, Table, Task, Train


def scenarios(held_out: list[Table]) -> dict[str, list[Task]]:
    some = held_out[::2]
    return {
        "8 workers": [replace(t.task(), name=f"{t.name}-workers", workers=8) for t in some],
        "Categories": [_with_categories(table) for table in some],
        "Slow starters end best": [_slow_start(shape) for shape in _SHAPES],
        "Accuracy, maximised": [_as_accuracy(table) for table in held_out if not table.measured],
        "One report a trial": [_reporting_once(table) for table in some],
        "One report, Hartmann-6": [_hartmann()],
        "Network on digits": [_digits()],
    }


def _with_categories(table: Table) -> Task:
    """Every second axis becomes five labels, in an order that says nothing."""
    levels = {}
    for name, axis in list(table.space.items())[::2]:
        values = (np.geomspace if axis.log else np.linspace)(axis.low, axis.high, 11)[1::2].tolist()
        random.Random(name).shuffle(values)
        levels[name] = dict(zip("abcde", values, strict=True))

    def start() -> Train:
        train = table.start()
        return lambda config: train({**config, **{name: levels[name][config[name]] for name in levels}})

    space = {**table.space, **{name: list(labels) for name, labels in levels.items()}}
    return replace(table.task(), name=f"{table.name}-categories", space=space, start=start)


def _as_accuracy(table: Table) -> Task:
    task, flipped = table.task(), replace(table, loss=1 - table.loss)
    name = f"{table.name}-accuracy"
    return Task(name, task.space, flipped.start, 1 - task.best, 1 - task.typical, mode="max")


def _reporting_once(table: Table) -> Task:
    task = replace(table, name=f"{table.name}-once", loss=table.loss[:, -1:]).task()
    return replace(task, max_t=1, budget=100)


# The share of the starting loss that is left after so many time constants.
_SHAPES: dict[str, Callable[[float], float]] = {
    "exponential": lambda time: math.exp(-time),
    "power": lambda time: (1 + time) ** -2,
    "plateau": lambda time: 1 / (1 + time**3),
}


def _slow_start(shape: str) -> Task:
    """A lower rate and a wider model learn more slowly and end lower, so early ranks mislead."""

    def curve(config: dict[str, Any]) -> Iterator[float]:
        rate = math.log10(config["rate"]) / 4 + 1
        misfit = (config["dropout"] - 0.3) ** 2 + (config["decay"] - 0.6) ** 2
        floor = 0.1 + 0.5 * rate + 0.2 * (1 - config["width"]) + misfit
        slowness = 40 ** (1 - rate) * (0.5 + config["width"])
        return (floor + (2.3 - floor) * _SHAPES[shape](epoch / slowness) for epoch in range(1, 51))

    space = {"rate": Range(1e-4, 1, log=True), **dict.fromkeys(("width", "dropout", "decay"), Range(0, 1))}
    best = min(
        min(curve({"rate": rate, "width": width, "dropout": 0.3, "decay": 0.6}))
        for rate in np.geomspace(1e-4, 1, 101).tolist()
        for width in np.linspace(0, 1, 11).tolist()
    )
    draws = np.random.default_rng(0).random((500, 4)).tolist()
    finals = [min(curve(dict(zip(space, [1e-4 ** draw[0], *draw[1:]], strict=True)))) for draw in draws]
    return Task(f"slow-{shape}", dict(space), lambda: curve, best, float(np.median(finals)))


def _hartmann() -> Task:
    """A standard smooth test function. Unlike a table, it rewards closing in on the optimum."""
    heights = np.array([1.0, 1.2, 3.0, 3.2])
    widths = np.array(
        [
            [10, 3, 17, 3.5, 1.7, 8],
            [0.05, 10, 17, 0.1, 8, 14],
            [3, 3.5, 1.7, 10, 17, 8],
            [17, 8, 0.05, 10, 0.1, 14],
        ]
    )
    centres = 1e-4 * np.array(
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ]
    )
    names = [f"x{axis}" for axis in range(6)]

    def train(config: dict[str, Any]) -> Iterator[float]:
        point = np.array([config[name] for name in names])
        yield -float(heights @ np.exp(-(widths * (point - centres) ** 2).sum(axis=1)))

    return Task(
        "hartmann", dict.fromkeys(names, Range(0, 1)), lambda: train, -3.32237, -0.1, max_t=1, budget=100
    )


def _digits() -> Task:
    """A real network. With `best` 0 and `typical` 1, the regret is the validation cross-entropy itself."""

    def start() -> Train:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
        from sklearn.neural_network import MLPClassifier

        images, labels = load_digits(return_X_y=True)
        x, x_valid, y, y_valid = train_test_split(images / 16, labels, test_size=0.4, random_state=0)

        def train(config: dict[str, Any]) -> Iterator[float]:
            network = MLPClassifier(
                (config["width"],) * config["layers"],
                config["activation"],
                alpha=config["decay"],
                batch_size=config["batch"],
                learning_rate_init=config["rate"],
                random_state=np.random.RandomState(0),
            )
            while True:
                network.partial_fit(x, y, classes=np.arange(10))
                right = network.predict_proba(x_valid)[np.arange(len(y_valid)), y_valid]
                yield -float(np.log(np.maximum(right, 1e-12)).mean())

        return train

    space: dict[str, Range | list[str]] = {
        "rate": Range(1e-5, 1, log=True),
        "decay": Range(1e-6, 10, log=True),
        "batch": Range(32, 512, log=True, integer=True),
        "width": Range(8, 128, log=True, integer=True),
        "layers": Range(1, 3, integer=True),
        "activation": ["relu", "tanh", "logistic"],
    }
    return Task("digits", space, start, best=0.0, typical=1.0, max_t=30, budget=600)
