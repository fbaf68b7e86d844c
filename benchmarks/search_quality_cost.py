"""What a suggestion and a scheduling decision cost as trials pile up, beside Optuna's TPE.

    OMP_NUM_THREADS=1 python benchmarks/search_quality_cost.py

Times are CPU milliseconds over the last 200 trials of a search of each size, in a space of eight axes.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import optuna

from tunefork import tune
from tunefork._core.rules import Rules
from tunefork._executors.simulated import Step
from tunefork._runner.simulation import simulate
from tunefork.tune.schedulers import AutoScheduler
from tunefork.tune.search import AutoSearch

NAMES = [f"x{axis}" for axis in range(8)]
WINDOW = 200


def loss(config: dict[str, float], epoch: int) -> float:
    return sum((config[name] - 0.3) ** 2 for name in NAMES) + (1 + config["x0"]) / math.sqrt(epoch)


def program(config: dict[str, float], done: int | None) -> Iterator[Step]:
    for epoch in range((done or 0) + 1, 51):
        yield Step({"loss": loss(config, epoch)}, weights=epoch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, nargs="+", default=[300, 10_000])
    sizes = parser.parse_args().trials
    suggestions: list[tuple[int, float]] = []
    decisions: list[tuple[int, float]] = []

    def timed(method: Callable[..., Any], times: list[tuple[int, float]]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.process_time()
            answer = method(*arguments)
            times.append((len(suggestions), 1000 * (time.process_time() - start)))
            return answer

        return call

    searcher, scheduler = AutoSearch(), AutoScheduler(50)
    searcher.suggest = timed(searcher.suggest, suggestions)
    scheduler.on_result = timed(scheduler.on_result, decisions)
    scheduler.on_free_slot = timed(scheduler.on_free_slot, decisions)
    space = {name: tune.uniform(0, 1) for name in NAMES}
    rules = Rules(
        space=space, searcher=searcher, scheduler=scheduler, metric="loss", mode="min", num_samples=max(sizes)
    )
    configs = [trial.config for trial in simulate(rules, program).state.trials.values()]
    print("| Trials | Suggestion | Slowest | Decision | TPE's suggestion | TPE / ours |\n" + "|---" * 6 + "|")
    for size in sizes:
        suggested, decided = (
            [spent for count, spent in times if size - WINDOW <= count < size]
            for times in (suggestions, decisions)
        )
        mean, peer = statistics.mean(suggested), tpe_suggestion(configs[:size])
        cells = [f"{spent:.2f}" for spent in (mean, max(suggested), statistics.mean(decided), peer)]
        print(f"| {size:,} | {' | '.join(cells)} | {peer / mean:.1f}× |")


def tpe_suggestion(configs: list[dict[str, float]]) -> float:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = dict.fromkeys(NAMES, optuna.distributions.FloatDistribution(0, 1))
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    for config in configs:
        study.add_trial(optuna.trial.create_trial(params=config, distributions=space, value=loss(config, 50)))
    times = []
    for _ in range(9):
        start = time.process_time()
        trial = study.ask(space)
        times.append(1000 * (time.process_time() - start))
        study.tell(trial, loss(trial.params, 50))
    return statistics.median(times)


if __name__ == "__main__":
    main()
