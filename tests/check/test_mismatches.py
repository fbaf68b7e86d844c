import pytest

from tunefork._check import check

MODEL = """import lightning as L
class Net(L.LightningModule):
    def step(self, stage):
        self.log(f"{stage}/loss", 1)
    def validation_step(self, batch):
        self.step("val")
"""
SCRIPT = """import lightning as L
from lightning.pytorch.callbacks import EarlyStopping
from net import Net
L.Trainer(callbacks=[EarlyStopping("NAME")]).fit(Net())
"""


@pytest.mark.parametrize(("name", "faults"), [("val/loss", 0), ("val_loss", 1), ("val/loss_epoch", 1)])
@pytest.mark.parametrize(("file", "text"), [("train.py", SCRIPT), ("c.yaml", "monitor: NAME")])
def test_monitor_is_held_against_model_in_another_file(tmp_path, file, text, name, faults):
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / file).write_text(text.replace("NAME", name))
    outcome = check([tmp_path])
    assert [finding.suggestion for finding in outcome.findings] == ["val/loss"] * faults
    assert len(outcome.skipped) == 1


def test_unseen_model_is_no_fault(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert check([tmp_path]).findings == []
