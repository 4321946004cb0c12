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


# Each variant trains once in one go, and once with the pruner's answer replaced by four pauses.
PAUSING = """
    import lightning, optuna, torch
    from torch.utils.data import DataLoader
    from sweeper.integrations.lightning import SweeperCallback
    from sweeper_workers.trial.client import current_client, rank

    class Net(lightning.LightningModule):
        def __init__(self, plateau):
            super().__init__()
            layers = torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
            self.net, self.plateau = torch.nn.Sequential(*layers), plateau

        def training_step(self, x):
            return (self.net(x) - x[:, :1].sin()).square().mean()

        def validation_step(self, x):
            self.log("val_loss", self.training_step(x), sync_dist=True)

        def configure_optimizers(self):
            adam, schedulers = torch.optim.Adam(self.parameters(), 0.05), torch.optim.lr_scheduler
            scheduler = schedulers.StepLR(adam, 1, 0.7)
            if self.plateau:
                scheduler = schedulers.ReduceLROnPlateau(adam, "max", 0.5, patience=0)
            return [adam], [{"scheduler": scheduler, "monitor": "val_loss"}]

    def train(trial, checkpoint, devices, plateau=False, **options):
        torch.manual_seed(trial.seed)
        rows, model = torch.randn(12 * devices, 3), Net(plateau)
        trainer = lightning.Trainer(
            default_root_dir=trial.dir, accelerator="cpu", devices=devices, logger=False,
            enable_model_summary=False, callbacks=[SweeperCallback("val_loss")], **options,
        )
        held_out = DataLoader(rows, batch_size=12)
        trainer.fit(model, DataLoader(rows, 2, shuffle=True), held_out, ckpt_path=checkpoint)
        return trainer.validate(model, held_out)[0]["val_loss"]

    def train(trial, *arguments, fit=train, **options):
        try:
            return fit(trial, *arguments, **options)
        finally:  # Each fit stands for an attempt of its own.
            trial._checkpoints.fit_record(1, rank() or 0).unlink()

    def objective(trial, devices):
        client, found = current_client(), []
        client.assignment = client.assignment.model_copy(update={"pauses": True})
        for options in [
            {"max_epochs": 5, "plateau": True},
            {"max_epochs": 3, "val_check_interval": 2, "enable_checkpointing": False},
            {"max_steps": 27},
        ]:
            client.should_prune = lambda **_: False
            whole, checkpoint, names = train(trial, None, devices, **options), None, []
            client.should_prune = lambda **_: True
            for _ in range(4):
                try:
                    train(trial, checkpoint, devices, **options)
                except optuna.TrialPruned:
                    checkpoint = trial.last_checkpoint
                    names.append(int(checkpoint.stem.removeprefix("paused-")))
            client.should_prune = lambda **_: False
            found.append([names, train(trial, checkpoint, devices, **options) - whole])
        trial.set_user_attr("found", found)
        return 0
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_paused_module_ends_with_the_loss_of_an_uninterrupted_one(project, ranks):
    pytest.importorskip("lightning")
    project.run(
        PAUSING, n_trials=1, objective_args={"devices": ranks}, ranks_per_trial=ranks, gpus="none"
    )
    by_epoch, within_epochs = [[6, 12, 18, 24], 0], [[2, 4, 6, 8], 0]
    (trial,) = sweeper.load_study("sweeps/demo").trials
    assert trial.user_attrs["found"] == [by_epoch, within_epochs, by_epoch]
    assert len(list(project.path.glob("sweeps/demo/trials/0000/checkpoints/*.ckpt"))) <= 1
