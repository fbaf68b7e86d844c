"""Population Based Training of a Lightning model on digits, and the schedule that trained the winner.

python examples/lightning_pbt.py
"""

import argparse
import logging
import warnings

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tunefork import tune
from tunefork.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from tunefork.tune.schedulers import PopulationBasedTraining


class Classifier(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        logits = self.net(pixels)
        self.log("loss", nn.functional.cross_entropy(logits, labels))
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.config["lr"], momentum=self.config["momentum"])


def train(config, digits, epochs):
    # PBT restarts trials often, and Lightning would introduce itself each time.
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    pixels, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    trainer = pl.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        # After an exploit, this resumes from the donor's checkpoint and puts the new config into effect.
        callbacks=[TuneReportCheckpointCallback(["loss", "accuracy"])],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(config),
        DataLoader(TensorDataset(pixels[:1400], labels[:1400]), 64, shuffle=True),
        DataLoader(TensorDataset(pixels[1400:], labels[1400:]), 200),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--population", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--storage-path", help="default: ~/tunefork_results")
    args = parser.parse_args()

    space = {"lr": tune.loguniform(0.01, 1.0), "momentum": tune.uniform(0.5, 0.95)}
    results = tune.Tuner(
        tune.with_parameters(train, digits=load_digits(), epochs=args.epochs),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=args.population,
            seed=0,
            scheduler=PopulationBasedTraining(
                time_attr="training_iteration",
                perturbation_interval=2,
                hyperparam_mutations=space,
                synch=True,
            ),
        ),
        run_config=tune.RunConfig(storage_path=args.storage_path),
    ).fit()

    print(f"Best accuracy: {results.get_best_result().metrics['accuracy']:.3f}")
    print(results.experiment.schedule())
