"""MonitorGuard, with no tuner: a monitored name that is never logged, and then the same run once it is fixed.

python examples/lightning_plateau.py
"""

import logging
import warnings

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tunefork.lightning import MonitorError, MonitorGuard


class Classifier(pl.LightningModule):
    def __init__(self, monitor):
        super().__init__()
        self.monitor = monitor
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        self.log("val/loss", nn.functional.cross_entropy(self.net(pixels), labels))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.03)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        # With strict=False, Lightning alone would train to the end and never lower the rate.
        return [optimizer], [{"scheduler": scheduler, "monitor": self.monitor, "strict": False}]


def train(monitor):
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    trainer = pl.Trainer(
        max_epochs=15,
        accelerator="cpu",
        callbacks=[MonitorGuard()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    try:
        trainer.fit(
            Classifier(monitor),
            DataLoader(TensorDataset(pixels[:1400], labels[:1400]), 64, shuffle=True),
            DataLoader(TensorDataset(pixels[1400:], labels[1400:]), 200),
        )
    except MonitorError as error:
        print(f"MonitorError after {trainer.current_epoch} epoch: {error}")
    else:
        print(f"Trained for {trainer.current_epoch} epochs.")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    print("Monitoring 'val_loss':", flush=True)
    train("val_loss")
    print("\nMonitoring 'val/loss':", flush=True)
    train("val/loss")
