"""One workload on one tuner, as a user's script: `workloads.py TUNER WORKLOAD FOLDER`. Run by speed.py.

A workload that is not timed as a whole script prints its figure on the last line.
"""

import os
import sys
import time

TUNER, WORKLOAD, FOLDER = sys.argv[1:]
# Ray's defaults start a process for each trial, at about one a second.
TRIALS = 20 if TUNER == "ray-default" else 500
REPORTS = 10_000

if WORKLOAD == "lightning":
    import lightning
    import torch

    class Tiny(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.lr, self.layer = lr, torch.nn.Linear(8, 1)

        def training_step(self, batch, index):
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def fit_tiny(lr, callback):
        data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
        loader = torch.utils.data.DataLoader(data, batch_size=16)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=3, callbacks=[callback], enable_checkpointing=False, **quiet)
        trainer.fit(Tiny(lr), loader, loader)
        return float(trainer.callback_metrics["loss"])


def tune_workload():
    """The same script for Ray Tune and tunefork, but for the imports."""
    tune_options, run_options = {"metric": "loss", "mode": "min"}, {"storage_path": FOLDER, "verbose": 0}
    if TUNER == "tunefork":
        import tunefork as ray
        from tunefork import tune
        from tunefork.tune.schedulers import PopulationBasedTraining
    else:
        import ray
        from ray import tune
        from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
        from ray.tune.schedulers import PopulationBasedTraining

        # params.json, result.json and progress.csv on both sides, and TensorBoard's files on neither.
        os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
        run_options["callbacks"] = [CSVLoggerCallback(), JsonLoggerCallback()]
        tune_options["reuse_actors"] = TUNER == "ray-best"
        if TUNER == "ray-default":
            del run_options["verbose"]
    ray.init(num_cpus=2, include_dashboard=False)

    def fit(trainable, trials, **options):
        results = tune.Tuner(
            trainable,
            param_space={"x": tune.uniform(0.001, 0.1)},
            tune_config=tune.TuneConfig(num_samples=trials, **tune_options, **options),
            run_config=tune.RunConfig(**run_options),
        ).fit()
        assert len(results) == trials and not results.errors
        return results

    def small(config):
        for step in range(3):
            tune.report({"loss": config["x"] / (step + 1)})

    def reporting(config):
        started = time.perf_counter()
        for _ in range(REPORTS):
            tune.report({"loss": config["x"]})
        tune.report({"loss": (time.perf_counter() - started) / REPORTS})

    def member(config):
        import tempfile

        first = 0
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder, open(os.path.join(folder, "step")) as file:
                first = int(file.read())
        for step in range(first + 1, 21):
            time.sleep(0.01)
            with tempfile.TemporaryDirectory() as folder:
                with open(os.path.join(folder, "step"), "w") as file:
                    file.write(str(step))
                saved = tune.Checkpoint.from_directory(folder) if step % 4 == 0 else None
                tune.report({"loss": config["x"] / step}, checkpoint=saved)

    if WORKLOAD == "small":
        fit(small, 4).get_best_result()
    elif WORKLOAD == "trials":
        times = [r.metrics["loss"] for r in fit(lambda config: tune.report({"loss": time.time()}), TRIALS)]
        print((TRIALS - 1) / (max(times) - min(times)))
    elif WORKLOAD == "report":
        print(fit(reporting, 1)[0].metrics["loss"])
    elif WORKLOAD == "pbt":
        mutations = {"x": tune.uniform(0.001, 0.1)}
        pbt = PopulationBasedTraining(
            "training_iteration", perturbation_interval=4, hyperparam_mutations=mutations
        )
        started = time.perf_counter()
        fit(member, 8, scheduler=pbt)
        print(time.perf_counter() - started)
    elif WORKLOAD == "lightning":
        if TUNER == "tunefork":
            from tunefork.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
        else:
            from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        def train(config):
            fit_tiny(config["x"], TuneReportCheckpointCallback("loss", save_checkpoints=False))

        fit(train, 8).get_best_result()


def optuna_workload():
    """In one process, so trials are not isolated, with random sampling and the journal on disk."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(os.path.join(FOLDER, "journal.log")))
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())

    def reporting(trial, steps):
        x = trial.suggest_float("x", 0.001, 0.1)
        for step in range(steps):
            trial.report(x / (step + 1), step)
        return x

    started = time.perf_counter()
    if WORKLOAD == "small":
        study.optimize(lambda trial: reporting(trial, 3), n_trials=4)
    elif WORKLOAD == "trials":
        study.optimize(lambda trial: reporting(trial, 0), n_trials=TRIALS)
        print(TRIALS / (time.perf_counter() - started))
    elif WORKLOAD == "report":
        # Optuna's cost grows with the length of a trial, so it gets short ones.
        study.optimize(lambda trial: reporting(trial, 100), n_trials=REPORTS // 100)
        print((time.perf_counter() - started) / REPORTS)
    elif WORKLOAD == "lightning":
        study.optimize(lambda trial: fit_tiny(reporting(trial, 3), lightning.Callback()), n_trials=8)


optuna_workload() if TUNER == "optuna" else tune_workload()
