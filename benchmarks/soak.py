"""Kills real searches at random moments, resumes them, and counts what was lost. Linux.

    python benchmarks/soak.py [--kills 200] [--seed 0] [--json]

Each kill is a SIGKILL, by process id, of the driver, a worker, or the template that workers are forked from.
A search (FIFO, ASHA and PBT in turn, three trials at once) takes up to five kills and then runs to its end.
Each trial has a forked child, like a data loader, and a program in a session of its own, like a rank. After
`report` has returned, a trial notes the result in a file outside the experiment: that is what must survive.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import tunefork
from tunefork import tune
from tunefork.tune.schedulers import ASHAScheduler, PopulationBasedTraining

STEPS = 12
TRIALS = 6
KILLS_A_SEARCH = 5
GRACE_SECONDS = 2.0
LEAK_SECONDS = 30.0
PATIENCE_SECONDS = 300
MARK = "TUNEFORK_SOAK_FOLDER"
VICTIMS = ("driver", "worker", "driver", "template", "driver", "worker")
SCHEDULERS = ("fifo", "asha", "pbt")
PLACES = ("journal", "tables", "result.json", "progress.csv")
FAULTS = (
    *(f"{fault} in {place}" for fault in ("lost", "doubled") for place in PLACES),
    "processes left",
    "processes left for good",
    "folders that won't resume",
    "killed runs shown as running",
)


def train(config):
    if os.fork() == 0:
        time.sleep(PATIENCE_SECONDS)
        os._exit(0)
    subprocess.Popen(["sleep", str(PATIENCE_SECONDS)], start_new_session=True)
    notes = os.open(Path(os.environ[MARK], "acknowledged"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    checkpoint = tune.get_checkpoint()
    rates = json.loads(Path(checkpoint.path, "rates").read_text()) if checkpoint else []
    os.makedirs("saving", exist_ok=True)
    while len(rates) < STEPS:
        time.sleep(0.005)
        rates.append(config["lr"])
        Path("saving", "rates").write_text(json.dumps(rates))
        # A redone step has the same weights, but every report has its own token.
        metrics = {
            "score": sum(rates),
            "weights": f"w{hash(tuple(rates))}",
            "token": "t" + os.urandom(8).hex(),
        }
        tune.report(metrics, checkpoint=None if len(rates) % 3 else tune.Checkpoint.from_directory("saving"))
        note = f"{tune.get_context().get_trial_id()} {metrics['weights']} {metrics['token']}\n"
        os.write(notes, note.encode())


def drive(folder: Path, scheduler: str) -> None:
    tunefork.init(num_cpus=3)
    if tune.Tuner.can_restore(folder / "run"):
        tune.Tuner.restore(folder / "run", train).fit()
        return
    space = {"lr": tune.uniform(0.1, 1)}
    schedulers = {
        "fifo": None,
        "asha": ASHAScheduler(max_t=STEPS, grace_period=4, reduction_factor=2),
        "pbt": PopulationBasedTraining(
            "training_iteration", perturbation_interval=3, hyperparam_mutations=space, resample_probability=1
        ),
    }
    tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig("max", "score", scheduler=schedulers[scheduler], num_samples=TRIALS),
        run_config=tune.RunConfig(
            "run",
            folder,
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=-1),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        ),
    ).fit()


def audit(folder: Path) -> Counter:
    """Compare a finished search with what its trials noted."""
    noted = [line.split() for line in (folder / "acknowledged").read_text().splitlines()]
    journal = map(json.loads, (folder / "run" / "journal.jsonl").read_text().splitlines())
    found = {place: Counter() for place in PLACES}
    found["journal"].update(event["metrics"]["token"] for event in journal if event["event"] == "result")
    for trial in tunefork.load(folder / "run").trials:
        for place, rows in {
            "tables": trial.rows(),
            "result.json": map(json.loads, (trial.folder / "result.json").read_text().splitlines()),
            "progress.csv": csv.DictReader((trial.folder / "progress.csv").read_text().splitlines()),
        }.items():
            found[place].update((trial.trial_id, row["weights"]) for row in rows)
    steps = {(trial, weights) for trial, weights, _ in noted}
    counts = Counter({"results acknowledged": len(noted), "steps redone": len(noted) - len(steps)})
    for place, times in found.items():
        wanted = {token for *_, token in noted} if place == "journal" else steps
        counts[f"lost in {place}"] = len(wanted - times.keys())
        counts[f"doubled in {place}"] = times.total() - len(times)
    return counts


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Soak:
    """One search, through all its drivers."""

    def __init__(self, folder: Path, scheduler: str, rng: random.Random) -> None:
        self.folder, self.scheduler, self.rng = folder, scheduler, rng
        self.counts: Counter = Counter()
        self.slowest = 0.0
        self.start()

    def start(self) -> None:
        with open(self.folder / "log", "ab") as log:
            self.driver = subprocess.Popen(
                [sys.executable, __file__, "--drive", self.scheduler],
                env={**os.environ, MARK: str(self.folder), "TUNEFORK_TENSORBOARD": "0"},
                stdout=log,
                stderr=log,
            )

    def kill(self, victim: str) -> bool:
        """False where the search ended first."""
        target = self.await_moment(victim)
        if target is None:
            return False
        try:
            family = target.children(recursive=True)
            target.kill()
        except psutil.NoSuchProcess:
            return self.kill(victim)
        killed = time.monotonic()
        self.counts[f"kills of the {victim}"] += 1
        self.await_end([target, *family], killed)
        if victim == "driver":
            self.driver.wait()
            self.await_end(self.marked(), killed)
            if tune.Tuner.can_restore(self.folder / "run"):
                statuses = [trial.status for trial in tunefork.load(self.folder / "run").trials]
                self.counts["killed runs shown as running"] += "RUNNING" in statuses
            self.start()
        return True

    def await_moment(self, victim: str) -> psutil.Process | None:
        """Counted in the journal's bytes, so that the moments spread over the run on a machine of any speed."""
        early = victim == "driver" and self.rng.random() < 0.2
        size = self.journal_size() + (0 if early else self.rng.randrange(1, 5000))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.driver.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
            with suppress(psutil.Error):
                driver = psutil.Process(self.driver.pid)
                # The template is forked just before the folder is created, or replayed and repaired.
                if self.journal_size() >= size and (templates := driver.children()):
                    time.sleep(self.rng.uniform(0, 0.02))
                    choices = {"driver": [driver], "template": templates, "worker": templates[0].children()}
                    if alive := list(filter(is_alive, choices[victim])):
                        return self.rng.choice(alive)
        return None

    def await_end(self, processes: list[psutil.Process], since: float) -> None:
        while (processes := list(filter(is_alive, processes))) and time.monotonic() < since + GRACE_SECONDS:
            time.sleep(0.005)
        self.counts["processes left"] += len(processes)
        # A starved machine ends them late; a leak never does.
        while (processes := list(filter(is_alive, processes))) and time.monotonic() < since + LEAK_SECONDS:
            time.sleep(0.05)
        self.slowest = max(self.slowest, time.monotonic() - since)
        self.counts["processes left for good"] += len(processes)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()

    def finish(self) -> None:
        try:
            self.driver.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self.driver.kill()
        failed = self.driver.wait()
        self.await_end(self.marked(), time.monotonic())
        statuses = [] if failed else [trial.status for trial in tunefork.load(self.folder / "run").trials]
        if statuses == ["TERMINATED"] * TRIALS:
            self.counts.update(audit(self.folder))
        else:
            self.counts["folders that won't resume"] += 1
            print(statuses, (self.folder / "log").read_text(), file=sys.stderr)

    def marked(self) -> list[psutil.Process]:
        """Every process of this search, wherever it has moved in the tree."""
        every = psutil.process_iter(["environ"])
        return [each for each in every if (each.info["environ"] or {}).get(MARK) == str(self.folder)]

    def journal_size(self) -> int:
        with suppress(OSError):
            return (self.folder / "run" / "journal.jsonl").stat().st_size
        return 0


def soak(kills: int, seed: int) -> dict[str, float]:
    rng = random.Random(seed)
    counts, slowest = Counter(dict.fromkeys(FAULTS, 0)), 0.0
    while counts["kills"] < kills and counts["searches"] < 2 * kills:
        with tempfile.TemporaryDirectory(prefix="soak-") as folder:
            search = Soak(Path(folder), SCHEDULERS[counts["searches"] % len(SCHEDULERS)], rng)
            for _ in range(min(KILLS_A_SEARCH, kills - counts["kills"])):
                counts["kills"] += search.kill(VICTIMS[counts["kills"] % len(VICTIMS)])
            search.finish()
        counts.update(search.counts, searches=1)
        slowest = max(slowest, search.slowest)
        print(f"{counts['kills']} kills, {sum(map(counts.get, FAULTS))} faults", file=sys.stderr)
    return {**counts, "longest wait for the last process (s)": round(slowest, 2)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--drive", choices=SCHEDULERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        drive(Path(os.environ[MARK]), options.drive)
        return 0
    figures = soak(options.kills, options.seed)
    print(json.dumps(figures) if options.json else "\n".join(f"{k:<40}{v:>8,}" for k, v in figures.items()))
    return int(figures["kills"] < options.kills or any(figures[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
