import json

import pytest

import sweeper

pytestmark = pytest.mark.slow

PRUNER = {"name": "threshold", "upper": 0.5}

# The loss is the trial's number.
TRAINING = """
    import os
    import PACKAGE as pl
    import torch
    from torch.utils.data import DataLoader
    from sweeper.integrations.lightning import SweeperCallback

    class Constant(pl.LightningModule):
        def __init__(self, loss, fatal_epoch=None):
            super().__init__()
            self.layer, self.loss, self.fatal_epoch = torch.nn.Linear(1, 1), loss, fatal_epoch

        def training_step(self, batch):
            if self.current_epoch == self.fatal_epoch:
                os._exit(1)
            self.log("other", 7.0)
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", float(self.loss + 100 * self.global_rank))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(model, folder, callback, checkpoint=None, **options):
        trainer = pl.Trainer(
            default_root_dir=folder, accelerator="cpu", max_epochs=3, callbacks=[callback],
            logger=False, enable_progress_bar=False, **options,
        )
        rows = DataLoader(torch.ones(4, 1))
        trainer.fit(model, rows, rows, ckpt_path=checkpoint)
        return trainer.callback_metrics["val_loss"]

    def objective(trial, fatal_epoch=None, **options):
        model = Constant(trial.number, fatal_epoch)
        trial.set_user_attr("resumed_from", trial.last_checkpoint and trial.last_checkpoint.stem)
        return fit(model, trial.dir, SweeperCallback("val_loss"), trial.last_checkpoint, **options)
"""


def training(package="lightning.pytorch"):
    pytest.importorskip(package)
    return TRAINING.replace("PACKAGE", package)


def test_the_callback_reports_logs_and_resumes_and_optunas_own_prunes(project):
    pytest.importorskip("optuna_integration")
    source = """
    from optuna_integration import PyTorchLightningPruningCallback

    def ours_then_optunas(trial):
        if trial.number == 0:
            pl.seed_everything(42)
            return objective(trial, fatal_epoch=1 if trial.attempt == 1 else None)
        return fit(Constant(1), trial.dir, PyTorchLightningPruningCallback(trial, "val_loss"))
    """
    trials = project.run(
        training() + source,
        objective="train.py:ours_then_optunas",
        n_trials=2,
        retries=1,
        pruner=PRUNER,
    )
    assert [(t["outcome"], t["attempts"]) for t in trials] == [("complete", 2), ("pruned", 1)]
    resumed, _ = sweeper.load_study("sweeps/demo").trials
    assert resumed.user_attrs["resumed_from"].startswith("epoch=0")
    assert resumed.intermediate_values == {0: 0, 1: 0, 2: 0}
    lines = (project.path / "sweeps/demo/trials/0000/metrics.jsonl").read_text().splitlines()
    assert any(json.loads(line)["metrics"].get("other") == 7 for line in lines)
    assert "seeded with" not in project.last.stderr  # Nothing is confirmed, so any seed will do.


def test_the_callback_prunes_every_rank_on_the_value_of_rank_0(project):
    (trial,) = project.run(
        training("pytorch_lightning"),
        status=1,  # No trial completes.
        objective_args={"devices": 2},
        ranks_per_trial=2,
        n_trials=1,
        pruner={"name": "threshold", "lower": 0.5, "n_warmup_steps": 1},
        gpus="none",
    )
    assert trial["outcome"] == "pruned"
    assert sweeper.load_study("sweeps/demo").trials[0].intermediate_values == {0: 0, 1: 0}


def test_the_callback_does_nothing_outside_a_sweep(project, recwarn):
    names = {}
    exec(project.write("train.py", training()).read_text(), names)
    assert names["fit"](names["Constant"](1), project.path, names["SweeperCallback"]("typo")) == 1
    assert not [warning for warning in recwarn if "Sweeper" in str(warning.message)]


def test_ddp_that_would_run_the_script_again_points_to_ranks_per_trial(project):
    source = """
    from sweeper import Sweeper

    Sweeper(objective, objective_args={"devices": 2}, name="demo", n_trials=1, gpus="none").run()
    """
    project.write("train.py", training() + source)
    project.python("train.py", status=1)
    (trial,) = project.trials()
    assert trial["outcome"] == "error"
    assert "ConfigError" in trial["reason"] and "ranks_per_trial" in trial["reason"]
