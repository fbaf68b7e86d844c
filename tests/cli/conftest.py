import csv
import json

import pytest
from click.testing import CliRunner

from tunefork._cli import main


@pytest.fixture
def command():
    """Run the command in this process, which is quicker than the `cli` fixture where there are many runs."""

    def run(*args, code=0):
        done = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        assert done.exit_code == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def ray_folder(tmp_path):
    """Two learning rates with two seeds each, as Ray writes them. One trial is a step short."""
    for number, (lr, seed, losses) in enumerate(
        [(0.1, 0, [4, 2, 1]), (0.1, 1, [6, 4]), (0.5, 0, [9, 8, 7]), (0.5, 1, [7, 6, 5])]
    ):
        folder = tmp_path / "run" / f"train_abcde_{number:05d}_{number}_2025-01-01_00-00-00"
        folder.mkdir(parents=True)
        config = {"lr": lr, "seed": seed, "clip": float("nan")}
        rows = [
            {
                "loss": loss,
                "done": step == len(losses),
                "training_iteration": step,
                "trial_id": f"abcde_{number:05d}",
                "time_total_s": step * (1 + seed / 4),
            }
            for step, loss in enumerate(losses, 1)
        ]
        (folder / "params.json").write_text(json.dumps(config))
        (folder / "result.json").write_text(
            "".join(json.dumps(row | {"config": config}) + "\n" for row in rows)
        )
        with open(folder / "progress.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return tmp_path / "run"
