"""Tables and a plot of regret. Every array is task × seed × epoch."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from quality.tasks import Floats

_BASELINES = ("Optuna, default", "Optuna, TPE + ASHA")
_STYLES = [("#777777", "-"), ("#e08214", "-"), ("#2166ac", "-"), ("#2166ac", "--")]
_RESAMPLES = 200


def mean_and_error(regrets: Floats) -> tuple[Floats, Floats]:
    """By epoch. The tasks are fixed, so the error is that of the seeds alone."""
    tasks, seeds, _ = regrets.shape
    return regrets.mean(axis=(0, 1)), np.sqrt(regrets.var(axis=1, ddof=1).sum(axis=0) / seeds) / tasks


def speed_up(regrets: Floats, baseline: Floats) -> float:
    """The budget over the epochs it takes to reach the baseline's final regret; NaN if it never does."""
    reached = np.flatnonzero(regrets.mean(axis=(0, 1)) <= baseline[:, :, -1].mean())
    return regrets.shape[2] / (reached[0] + 1) if len(reached) else math.nan


def table_rows(curves: dict[str, Floats]) -> str:
    lines = [
        "| Tuner | At 250 | At 500 | At 1,000 | Speed-up over default | Over TPE + ASHA |",
        "|---|---|---|---|---|---|",
    ]
    for name, regrets in curves.items():
        mean, error = mean_and_error(regrets)
        cells = [f"{mean[epoch - 1]:.3f} ± {error[epoch - 1]:.3f}" for epoch in (250, 500, 1000)]
        cells += ["" if name == other else _speed_up_cell(regrets, curves[other]) for other in _BASELINES]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _speed_up_cell(regrets: Floats, baseline: Floats) -> str:
    factor = speed_up(regrets, baseline)
    if math.isnan(factor):
        return "not reached"
    rng = np.random.default_rng(0)

    def resampled(runs: Floats) -> Floats:
        tasks, seeds, _ = runs.shape
        return runs[np.arange(tasks)[:, None], rng.integers(seeds, size=(tasks, seeds))]

    factors = [speed_up(resampled(regrets), resampled(baseline[:, :, -1:])) for _ in range(_RESAMPLES)]
    return f"{factor:.1f}× ± {np.nanstd(factors):.1f}"


def scenario_row(title: str, theirs: Floats, mine: Floats) -> str:
    (their_mean, their_error), (my_mean, my_error) = mean_and_error(theirs), mean_and_error(mine)
    lead, noise = their_mean[-1] - my_mean[-1], 2 * math.hypot(their_error[-1], my_error[-1])
    verdict = "within noise" if abs(lead) <= noise else "better" if lead > 0 else "worse"
    return (
        f"| {title} | {their_mean[-1]:.3f} ± {their_error[-1]:.3f} "
        f"| {my_mean[-1]:.3f} ± {my_error[-1]:.3f} | {verdict} |"
    )


def plot(groups: dict[str, dict[str, Floats]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True)
    for panel, (title, curves) in zip(panels, groups.items(), strict=True):
        for (name, regrets), (colour, dashes) in zip(curves.items(), _STYLES, strict=True):
            mean, error = mean_and_error(regrets)
            epochs = np.arange(1, len(mean) + 1)
            panel.plot(epochs, mean, dashes, color=colour, label=name)
            panel.fill_between(epochs, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
        panel.set(title=title, xlabel="Epochs spent", xlim=(0, len(mean)), ylim=(0.01, 1), yscale="log")
        ticks = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
        panel.set_yticks(ticks, map(str, ticks))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Mean regret (lower is better)")
    panels[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)
