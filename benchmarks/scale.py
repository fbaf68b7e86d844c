"""Whether a trial, a report and a resume cost the same in a run ten times the size. Linux and macOS.

    python benchmarks/scale.py [--shrink 1] [--case N] [--real] [--json]

Each run has a driver process of its own, which goes through `tune.run` with its usual output, then
`get_best_result`. Rows marked "real" fork a process for every trial. Rows marked "simulated" swap in the
simulated executor and keep everything else: the engine, the journal and each trial's files on a real disk. A
second driver then resumes the folder as after a kill, with its files out of the page cache, and checks every
trial's files. CPU is the driver's own, without its workers; memory is its peak resident size. The largest
folder takes 2.5 GB of temporary space.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_MB = 500
MOST_GROWTH = 1.5

# What is counted, the executor, and the small and the large run as (trials, results of each).
CASES = (
    ("trial", "simulated", (10_000, 10), (100_000, 10)),
    ("trial", "real", (1_000, 1), (10_000, 1)),
    ("report", "real", (1, 100_000), (1, 1_000_000)),
)


def drive(folder: str, executor: str, trials: int, results: int, resume: bool) -> dict[str, float]:
    from tunefork import tune
    from tunefork._executors.simulated import SimulatedExecutor, Step
    from tunefork._runner import runtime

    def train(config):
        for step in range(1, results + 1):
            tune.report({"loss": config["lr"] / step, "accuracy": 1 - 1 / step})

    def program(config, weights):
        for step in range(1, results + 1):
            yield Step({"loss": config["lr"] / step, "accuracy": 1 - 1 / step}, seconds=1e-4)

    if executor == "simulated":
        type(runtime.current()).executor = lambda *_: SimulatedExecutor(program, 2, start=time.time())
    wall, cpu = time.perf_counter(), time.process_time()
    analysis = tune.run(
        train,
        config={"lr": tune.loguniform(1e-4, 1), "layers": tune.randint(1, 9)},
        metric="loss",
        mode="min",
        num_samples=trials,
        name="run",
        storage_path=folder,
        resume=resume,
    )
    grid = tune.ResultGrid(analysis)
    best = grid.get_best_result()
    figures = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    assert best.metrics["training_iteration"] == results and best.checkpoint is None
    assert sum(trial.row_count() for trial in grid.experiment.trials) == trials * results
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {**figures, "mb": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)}


def in_a_new_driver(*arguments: object) -> dict[str, float]:
    done = subprocess.run(
        [sys.executable, __file__, "--drive", json.dumps(arguments)],
        env={**os.environ, "TUNEFORK_TENSORBOARD": "0"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def drop_last_line(journal: Path) -> None:
    """Without the line that marks an orderly end, the folder is that of a killed driver."""
    with open(journal, "r+b") as file:
        start = file.seek(-200, os.SEEK_END)
        file.truncate(start + file.read().rindex(b'{"event":"run-ended"'))


def evict(folder: str) -> None:
    """Both sizes resume from the disk, as after a reboot. Otherwise only the small one is sure to be cached."""
    if hasattr(os, "posix_fadvise"):
        os.sync()
        for place, _, names in os.walk(folder):
            for name in names:
                file = os.open(os.path.join(place, name), os.O_RDONLY)
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(file)


def measure(unit: str, executor: str, trials: int, results: int) -> list[dict]:
    with tempfile.TemporaryDirectory(prefix="scale-") as folder:
        ran = in_a_new_driver(folder, executor, trials, results, False)
        drop_last_line(Path(folder, "run", "journal.jsonl"))
        evict(folder)
        resumed = in_a_new_driver(folder, executor, trials, results, True)
    each = 1e6 / (trials if unit == "trial" else trials * results)
    return [
        {
            "work": f"{work}, per {unit} ({executor})",
            "trials": trials,
            "results": trials * results,
            "wall_s": figures["wall"],
            "wall_us": figures["wall"] * each,
            "cpu_us": figures["cpu"] * each,
            "mb": figures["mb"],
        }
        for work, figures in (("run", ran), ("resume", resumed))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    parser.add_argument("--real", action="store_true", help="use real processes in every row; much slower")
    parser.add_argument("--case", type=int, choices=(1, 2, 3), help="run just this group of rows")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        print(json.dumps(drive(*json.loads(options.drive))))
        return 0
    rows = []
    for unit, executor, *sizes in [CASES[options.case - 1]] if options.case else CASES:
        by_trials, by_results = (options.shrink, 1) if unit == "trial" else (1, options.shrink)
        small, large = (
            measure(unit, "real" if options.real else executor, trials // by_trials, results // by_results)
            for trials, results in sizes
        )
        for before, after in zip(small, large, strict=True):
            rows += [before, {**after, "growth": after["cpu_us"] / before["cpu_us"]}]
    if options.json:
        print(json.dumps(rows))
    else:
        print("| Work | Trials | Results | Whole, s | Wall, µs | CPU, µs | CPU, large/small | Peak, MB |")
        print("|---" * 8 + "|")
        for row in rows:
            growth = f"{row['growth']:.2f}" if "growth" in row else ""
            print(
                f"| {row['work']} | {row['trials']:,} | {row['results']:,} | {row['wall_s']:.1f} "
                f"| {row['wall_us']:,.0f} | {row['cpu_us']:,.0f} | {growth} | {row['mb']:.0f} |"
            )
    return int(any(row["mb"] > MOST_MB or row.get("growth", 1) > MOST_GROWTH for row in rows))


if __name__ == "__main__":
    sys.exit(main())
