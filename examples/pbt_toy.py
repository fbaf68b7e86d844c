"""The toy problem of the PBT paper (Jaderberg et al., 2017).

Maximise q = 1.2 - θ0² - θ1², but only by gradient steps on the surrogate 1.2 - h0·θ0² - h1·θ1².
Two workers start at h = (1, 0) and h = (0, 1). Alone, each can mend one coordinate, and ends at 0.39.
"""

import json
import tempfile
from pathlib import Path

from tunefork import tune
from tunefork.tune.schedulers import PopulationBasedTraining
from tunefork.tune.search import BasicVariantGenerator


def train(config):
    theta = [0.9, 0.9]
    if checkpoint := tune.get_checkpoint():
        theta = json.loads(Path(checkpoint.path, "theta.json").read_text())
    while True:
        theta = [
            value - 0.05 * 2 * h * value for value, h in zip(theta, (config["h0"], config["h1"]), strict=True)
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "theta.json").write_text(json.dumps(theta))
            tune.report({"q": 1.2 - theta[0] ** 2 - theta[1] ** 2}, checkpoint=tune.Checkpoint(folder))


def search(scheduler):
    return tune.Tuner(
        train,
        param_space={"h0": tune.uniform(0, 1), "h1": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            metric="q",
            mode="max",
            search_alg=BasicVariantGenerator(
                points_to_evaluate=[{"h0": 1.0, "h1": 0.0}, {"h0": 0.0, "h1": 1.0}]
            ),
            scheduler=scheduler,
            num_samples=2,
            seed=0,
        ),
        run_config=tune.RunConfig(stop={"training_iteration": 100}, verbose=0),
    ).fit()


grid = search(None)
pbt = search(
    PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=4,
        hyperparam_mutations={"h0": tune.uniform(0, 1), "h1": tune.uniform(0, 1)},
        synch=True,
    )
)
print(pbt.experiment.schedule(), end="\n\n")
print(f"Grid search: q = {grid.get_best_result().metrics['q']:.3f}")
print(f"PBT:         q = {pbt.get_best_result().metrics['q']:.3f}")
