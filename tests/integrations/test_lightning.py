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
            if self.current_epoch == self.fatal_epoch and self.global_rank == 0:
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

    def objective(trial, **options):
        model = Constant(trial.number, fatal_epoch=1 if trial.attempt == 1 else None)
        trial.set_user_attr("resumed_from", trial.last_checkpoint and trial.last_checkpoint.stem)
        return fit(model, trial.dir, SweeperCallback("val_loss"), trial.last_checkpoint, **options)
"""


def training(package="lightning.pytorch"):
    pytest.importorskip(package)
    return TRAINING.replace("PACKAGE", package)


@pytest.mark.parametrize(("package", "ranks"), [("pytorch_lightning", 1), ("lightning.pytorch", 2)])
def test_the_callback_reports_logs_prunes_and_marks_checkpoints(project, package, ranks):
    trials = project.run(
        training(package),
        objective_args={"devices": ranks},
        ranks_per_trial=ranks,
        n_trials=2,
        retries=1,
        pruner=PRUNER,
        gpus="none",
    )
    assert [(t["outcome"], t["attempts"]) for t in trials] == [("complete", 2), ("pruned", 1)]
    resumed, pruned = sweeper.load_study("sweeps/demo").trials
    assert resumed.user_attrs["resumed_from"].startswith("epoch=0")
    assert resumed.intermediate_values == {0: 0, 1: 0, 2: 0}
    assert pruned.intermediate_values == {0: 1}
    lines = (project.path / "sweeps/demo/trials/0001/metrics.jsonl").read_text().splitlines()
    assert any(json.loads(line)["metrics"].get("other") == 7 for line in lines)


def test_the_callback_does_nothing_outside_a_sweep(project, recwarn):
    names = {}
    exec(project.write("train.py", training()).read_text(), names)
    assert names["fit"](names["Constant"](1), project.path, names["SweeperCallback"]("typo")) == 1
    assert not [warning for warning in recwarn if "Sweeper" in str(warning.message)]


def test_optunas_own_callback_prunes(project):
    pytest.importorskip("optuna_integration")
    source = """
    from optuna_integration import PyTorchLightningPruningCallback

    def objective(trial):
        callback = PyTorchLightningPruningCallback(trial, "val_loss")
        loss = fit(Constant(trial.number), trial.dir, callback)
        callback.check_pruned()
        return loss
    """
    trials = project.run(training() + source, n_trials=2, pruner=PRUNER)
    assert [trial["outcome"] for trial in trials] == ["complete", "pruned"]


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
