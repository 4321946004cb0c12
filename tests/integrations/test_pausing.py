"""Real trainings store the same values straight through, under pauses and after interruptions."""

import importlib.util
import os
import signal

import pytest

import sweeper
from sweeper.access.reading import read_study
from tests.project import wait_until

pytestmark = pytest.mark.slow

# Training takes a weight from 0 towards 1, and validation wants 0.5. So the loss is best at the
# third validation, and early stopping ends the fit at the sixth. Trial 2 repeats trial 0, and
# waits to be interrupted: first while early stopping counts, and then when it has ended the fit.
COMMON = """
    import functools, pathlib, time, torch

    ROWS = torch.linspace(0.9, 1.1, 4)

    def objective(trial):
        def reach(place):
            if trial.number == 2 and (trial.attempt, place) in [(1, 9), (2, "end")]:
                pathlib.Path(f"waiting-{trial.attempt}").touch()
                time.sleep(600)

        trial.set_user_attr("resumed", trial.last_checkpoint is not None)
        loss, steps = train(trial, 0.05 + 0.002 * (trial.number % 2), reach)
        trial.set_user_attr("steps", steps)
        reach("end")
        return loss
"""
TRANSFORMERS = """
    from transformers import EarlyStoppingCallback, Trainer, TrainingArguments
    from sweeper.integrations.transformers import SweeperCallback

    class Weight(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, labels):
            noise = 0.01 * self.training * torch.randn(1)
            return {"loss": (self.weight + noise - labels).square().mean()}

    def train(trial, lr, reach):
        arguments = TrainingArguments(
            str(trial.dir), seed=0, use_cpu=True, report_to="none", optim="sgd",
            learning_rate=lr, lr_scheduler_type="constant", max_grad_norm=0, max_steps=16,
            per_device_train_batch_size=2, eval_strategy="steps", eval_steps=2, save_steps=2,
            load_best_model_at_end=True,
        )
        trainer = Trainer(
            Weight(), arguments, train_dataset=[{"labels": row} for row in ROWS],
            eval_dataset=[{"labels": torch.tensor(0.5)}],
            callbacks=[SweeperCallback("eval_loss"), EarlyStoppingCallback(3)],
        )
        trainer.model.register_forward_hook(lambda *_: reach(trainer.state.global_step))
        trainer.train(resume_from_checkpoint=trial.last_checkpoint)
        return trainer.evaluate()["eval_loss"], trainer.state.global_step
"""
# Lightning's checkpoints hold no random state, so this training draws nothing.
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from torch.utils.data import DataLoader
    from sweeper.integrations.lightning import SweeperCallback

    class Weight(lightning.LightningModule):
        def __init__(self, make_optimizer, reach):
            super().__init__()
            self.save_hyperparameters("make_optimizer", logger=False)
            self.weight, self.reach = torch.nn.Parameter(torch.zeros(())), reach

        def training_step(self, target):
            self.reach(self.global_step)
            return (self.weight - target).square().mean()

        def validation_step(self, target):
            self.log("val_loss", (self.weight - target).square().mean())

        def configure_optimizers(self):
            return self.hparams.make_optimizer(self.parameters())

    def train(trial, lr, reach):
        # Hydra's `_partial_` gives such a partial.
        model = Weight(functools.partial(torch.optim.SGD, lr=lr), reach)
        best, stopping = ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", patience=3)
        trainer = lightning.Trainer(
            default_root_dir=trial.dir, accelerator="cpu", max_epochs=8, enable_model_summary=False,
            logger=lightning.pytorch.loggers.CSVLogger(trial.dir), enable_progress_bar=False,
            callbacks=[SweeperCallback("val_loss"), best, ModelCheckpoint(), stopping],
        )
        rows = DataLoader(ROWS, 2, num_workers=1, persistent_workers=True)
        held_out = DataLoader(torch.tensor([0.5]))
        trainer.fit(model, rows, held_out, ckpt_path=trial.last_checkpoint)
        steps = trainer.global_step
        (metrics,) = trainer.validate(model, held_out, ckpt_path="best", weights_only=False)
        return metrics["val_loss"], steps
"""


def stored(study):
    trials = sweeper.load_study(study).trials
    return [(t.values, t.intermediate_values, t.user_attrs.get("steps")) for t in trials]


def interrupt(project, attempt, signal_number):
    sweep, waiting = project.start(), project.path / f"waiting-{attempt}"
    wait_until(lambda: waiting.exists() or sweep.poll() is not None, timeout=240)
    assert waiting.exists(), sweep.output()
    os.killpg(sweep.pid, signal_number)
    wait_until(lambda: not project.processes())


# This is one test because each start of a sweep spends seconds on importing the framework.
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("library", "max_step"), [("lightning", 8), ("transformers", 32)])
def test_interruptions_and_pauses_change_no_stored_value(project, library, max_step):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    source = COMMON + {"lightning": LIGHTNING, "transformers": TRANSFORMERS}[library]

    project.config(source, n_trials=3, pruner="none", gpus="none")
    interrupt(project, 1, signal.SIGINT)
    interrupt(project, 2, signal.SIGKILL)
    project.sweep("start", "demo.yaml")
    *undisturbed, interrupted = stored("sweeps/demo")
    assert [steps for _, _, steps in undisturbed] == [12, 12]
    assert [trial["attempts"] for trial in project.trials()] == [1, 1, 3]
    assert sweeper.load_study("sweeps/demo").trials[2].user_attrs["resumed"]
    assert interrupted == undisturbed[0]

    # A first trial always pauses, and this budget has room to finish both.
    limits = {"budget": "3x", "max_step": max_step, "n_trials": 2}
    project.sweep("start", project.config(source, name="paused", gpus="none", **limits))
    first, _ = read_study(project.path / "sweeps/paused").trials
    assert "paused" in [stretch.outcome.value for stretch in first.record.history]
    assert stored("sweeps/paused") == undisturbed
