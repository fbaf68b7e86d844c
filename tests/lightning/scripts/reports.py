"""Trials that report in different ways, with the older package name and our import first."""

import os
import subprocess
import sys

from tunefork import tune
from tunefork.tune.integration.pytorch_lightning import TuneReportCallback, TuneReportCheckpointCallback

# isort: split
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

CALLBACKS = {
    "everything": lambda: TuneReportCallback(),
    "name": lambda: TuneReportCallback("val/loss"),
    "list": lambda: TuneReportCallback(["val/loss", "late", "lr"]),
    "mapping": lambda: TuneReportCheckpointCallback({"loss": "val/loss"}, filename="sub/model.ckpt"),
    "old_order": lambda: TuneReportCheckpointCallback(["val/loss"], "old.ckpt", "epoch_end"),
    "no_saving": lambda: TuneReportCheckpointCallback("val/loss", save_checkpoints=False),
    "batches": lambda: TuneReportCallback("train/step", on="train_batch_end"),
    "two_hooks": lambda: TuneReportCallback("val/loss", on=["validation_end", "train_end"]),
    "test": lambda: TuneReportCallback("test/loss", on="test_end"),
    "validate": lambda: TuneReportCallback("val/loss"),
    "rare_validation": lambda: TuneReportCallback("val/loss"),
    "typo": lambda: TuneReportCallback({"loss": "val_loss", "late": "late"}),
    "rare_metric": lambda: TuneReportCallback(["val/loss", "bleu"]),
    "unguarded": lambda: TuneReportCallback(["val_loss", "late"], guard=False),
}
RANK = """
import os
from tunefork import tune
for step in range(2):
    tune.report({"rank": int(os.environ["RANK"]), "step": step})
"""


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        self.log("train/step", self.global_step, on_step=True, on_epoch=True)
        return self.layer(batch).sum()

    def validation_step(self, batch, index):
        self.log("val/loss", self.current_epoch)

    def test_step(self, batch, index):
        self.log("test/loss", 7.0)

    def on_train_epoch_end(self):
        self.log("late", 10 + self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.layer.weight}, {"params": self.layer.bias, "lr": 0.5}], 0.1)


def spawned_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for step in range(2):
        tune.report({"rank": rank, "step": step})
    torch.distributed.barrier()


def train(config):
    case = config["case"]
    if case == "spawn":
        return torch.multiprocessing.spawn(spawned_rank, args=(os.path.abspath("store"),), nprocs=2)
    if case == "torchrun":
        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--no-python"]
        subprocess.run([sys.executable, *launch, *meeting, sys.executable, "-c", RANK], check=True)
        return None
    trainer = pl.Trainer(
        max_epochs=6 if case == "rare_validation" else 2,
        check_val_every_n_epoch=3 if case == "rare_validation" else 1,
        accelerator="gpu" if case == "gpu" else "cpu",
        devices=1,
        callbacks=[CALLBACKS["mapping" if case == "gpu" else case]()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, data = Model(), DataLoader(torch.ones(4, 1), 2)
    if case == "validate":
        trainer.validate(model, data, verbose=False)
    else:
        trainer.fit(model, data, data)
        trainer.test(model, data, verbose=False)


tune.run(
    train,
    config={"case": tune.grid_search(sys.argv[2:] or [*CALLBACKS, "spawn", "torchrun"])},
    resources_per_trial={"cpu": 1, "gpu": int("gpu" in sys.argv[2:])},
    storage_path=sys.argv[1],
    raise_on_failed_trial=False,
)
