"""Tune a Lightning model on digits under ASHA, with two processes for each trial.

python examples/lightning_digits.py --strategy ddp_spawn
"""

import argparse

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tunefork import tune
from tunefork.tune import CLIReporter
from tunefork.tune.integration.pytorch_lightning import TuneReportCallback
from tunefork.tune.schedulers import ASHAScheduler


class Classifier(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.lr = config["lr"]
        self.net = nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        logits = self.net(pixels)
        self.log("val/loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val/accuracy", (logits.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def train(config, digits, strategy, epochs):
    pixels, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    trainer = pl.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        logger=TensorBoardLogger(save_dir=tune.get_trial_dir(), name="", version="."),
        callbacks=[TuneReportCallback({"loss": "val/loss", "accuracy": "val/accuracy"})],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        log_every_n_steps=5,
    )
    trainer.fit(
        Classifier(config),
        DataLoader(TensorDataset(pixels[:1400], labels[:1400]), config["batch_size"], shuffle=True),
        DataLoader(TensorDataset(pixels[1400:], labels[1400:]), 200),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=["ddp_spawn", "ddp", "ddp_fork"], default="ddp_spawn")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--storage-path", help="default: ~/tunefork_results")
    args = parser.parse_args()

    analysis = tune.run(
        tune.with_parameters(train, digits=load_digits(), strategy=args.strategy, epochs=args.epochs),
        config={
            "lr": tune.loguniform(1e-4, 1e-1),
            "width": tune.choice([32, 64, 128]),
            "batch_size": tune.choice([32, 64]),
        },
        metric="loss",
        mode="min",
        num_samples=args.samples,
        resources_per_trial={"cpu": 2},
        scheduler=ASHAScheduler(max_t=args.epochs, grace_period=1, reduction_factor=2),
        progress_reporter=CLIReporter(metric_columns=["loss", "accuracy", "training_iteration"]),
        storage_path=args.storage_path,
    )
    print("Best config:", analysis.best_config)
