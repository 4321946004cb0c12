"""Trials that run several fits, and what the callbacks doubt, on the real frameworks."""

import importlib.util

import pytest

import sweeper
from sweeper.access.reading import read_study

pytestmark = pytest.mark.slow

# In four steps, each fold takes a weight from 0 to 15/16 of its target. A fold that starts from
# another's checkpoint ends elsewhere. `deaths` has the fold in which each attempt is killed.
COMMON = """
    import os, signal, torch

    def die_if(is_due):
        if is_due:
            os.kill(os.getpid(), signal.SIGKILL)

    def objective(trial, deaths=(), reuse=False, read_once=False, metric=METRIC, **options):
        callback, weights, first = SweeperCallback(metric), [], trial.last_checkpoint
        for fold, target in enumerate([16.0, 32.0, 64.0]):
            dies = list(deaths[trial.attempt - 1 : trial.attempt]) == [fold]
            checkpoint = first if read_once else trial.last_checkpoint
            weights.append(fit(trial, target, callback, checkpoint, dies, **options))
            callback = callback if reuse else SweeperCallback(metric)
        return sum(weights)
"""
RIGHT = [15 + 30 + 60]
LIGHTNING = """
    import lightning, torch
    from sweeper.integrations.lightning import SweeperCallback

    METRIC = "val_loss"

    class Weight(lightning.LightningModule):
        def __init__(self, dies):
            super().__init__()
            self.weight, self.dies = torch.nn.Parameter(torch.zeros(())), dies

        def training_step(self, target):
            die_if(self.dies and self.current_epoch == 2)
            return (self.weight - target).square().mean()

        def validation_step(self, target):
            self.log("val_loss", self.training_step(target))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    def fit(trial, target, callback, checkpoint, dies, ranks=1, strategy="auto"):
        model, rows = Weight(dies), torch.utils.data.DataLoader(torch.full((ranks,), target))
        trainer = lightning.Trainer(
            default_root_dir=trial.dir, accelerator="cpu", devices=ranks, strategy=strategy,
            max_epochs=4, logger=False, enable_model_summary=False, callbacks=[callback],
        )
        trainer.fit(model, rows, rows, ckpt_path=checkpoint)
        return model.weight.item()
"""
TRANSFORMERS = """
    import torch
    from transformers import Trainer, TrainingArguments
    from sweeper.integrations.transformers import SweeperCallback

    METRIC = "eval_loss"

    class Weight(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, labels):
            return {"loss": (self.weight - labels).square().mean()}

    def fit(trial, target, callback, checkpoint, dies, ranks=1):
        model, rows = Weight(), [{"labels": torch.tensor(target)}] * 2
        arguments = TrainingArguments(
            str(trial.dir), use_cpu=True, report_to="none", max_steps=4, optim="sgd",
            learning_rate=0.25, lr_scheduler_type="constant", max_grad_norm=0,
            eval_strategy="steps", eval_steps=1, save_steps=1,
        )
        trainer = Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback]
        )
        model.register_forward_hook(lambda *_: die_if(dies and trainer.state.global_step == 3))
        trainer.train(resume_from_checkpoint=checkpoint)
        return model.weight.item()
"""


@pytest.fixture(params=["lightning", "transformers"])
def source(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return {"lightning": LIGHTNING, "transformers": TRANSFORMERS}[request.param] + COMMON


def reported_steps():
    return sorted(sweeper.load_study("sweeps/demo").trials[0].intermediate_values)


@pytest.mark.parametrize(("ranks", "deaths", "reuse"), [(1, [0, 1], True), (2, [1], False)])
def test_each_fold_trains_by_itself_whichever_is_killed(project, source, ranks, deaths, reuse):
    arguments = {"deaths": deaths, "reuse": reuse, "ranks": ranks}
    (trial,) = project.run(
        source, n_trials=1, retries=2, objective_args=arguments, ranks_per_trial=ranks, gpus="none"
    )
    assert (trial["values"], trial["attempts"]) == (RIGHT, len(deaths) + 1)
    # The Trainer's steps are samples, and each of its epochs is one batch of two.
    steps = range(2, 25, 2) if "transformers" in source else range(12)
    assert reported_steps() == list(steps)
    assert read_study(project.path / "sweeps/demo").trials[0].record.max_step == 12 * steps.step


def test_folds_follow_each_other_in_processes_that_lightning_starts(project):
    pytest.importorskip("lightning")
    arguments = {"ranks": 2, "strategy": "ddp_fork"}
    (trial,) = project.run(LIGHTNING + COMMON, n_trials=1, objective_args=arguments, gpus="none")
    assert (trial["values"], reported_steps()) == (RIGHT, list(range(12)))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"objective_args": {"deaths": [0], "read_once": True}}, "checkpoint of the first fit"),
        ({"objective_args": {"metric": "los"}}, "never saw `los`"),
    ],
)
def test_a_mistake_in_the_callbacks_use_stops_the_sweep(project, source, settings, complaint):
    # Lightning would remove the checkpoint that the second fold is given.
    keep_all = "callbacks=[callback, lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1)],"
    source = source.replace("callbacks=[callback],", keep_all)
    (trial,) = project.run(source, status=2, n_trials=3, retries=1, gpus="none", **settings)
    assert trial["outcome"] == "doubted"
    assert complaint in project.last.stderr


def test_the_trainers_default_seed_stops_a_sweep_that_confirms(project):
    pytest.importorskip("transformers")
    (trial,) = project.run(TRANSFORMERS + COMMON, status=2, n_trials=3, confirm=True, gpus="none")
    assert trial["outcome"] == "doubted"
    assert "seed=sweeper.current_trial().seed" in project.last.stderr
