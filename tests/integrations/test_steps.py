"""The steps and the lengths that the callbacks give, on the real frameworks."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from sweeper.access.reading import read_study

pytestmark = pytest.mark.slow

# Each trial trains on ten rows, with the options of its place in `fits`.
COMMON = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    def objective(trial, fits):
        options = dict(fits[trial.number % len(fits)])
        rows, lengths = Stream() if options.pop("stream", False) else ROWS, []
        for _ in range(options.pop("folds", 1)):
            fit(trial, rows, **options)
            lengths.append(trial.max_step)
        trial.set_user_attr("lengths", lengths)
        return trial.params.get("x", 0)
"""
TRANSFORMERS = """
    import torch
    from transformers import Trainer, TrainingArguments
    from sweeper.integrations.transformers import SweeperCallback

    ROWS = [{"labels": torch.tensor(1.0)}] * 10

    class Weight(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": (self.weight - labels).square().mean()}

    def fit(trial, rows, batch, accumulate=1, epochs=2, every=None, **options):
        arguments = TrainingArguments(
            str(trial.dir), use_cpu=True, report_to="none", save_strategy="no",
            per_device_train_batch_size=batch, gradient_accumulation_steps=accumulate,
            num_train_epochs=epochs, eval_strategy="steps" if every else "epoch", eval_steps=every,
            **options,
        )
        Trainer(
            Weight(1, 1), arguments, train_dataset=rows, eval_dataset=ROWS,
            callbacks=[SweeperCallback("eval_loss")],
        ).train()
"""
LIGHTNING = """
    import lightning, torch
    from torch.utils.data import DataLoader
    from sweeper.integrations.lightning import SweeperCallback

    ROWS = torch.ones(10, 1)

    class Weight(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(trial, rows, batch, accumulate=1, epochs=2, every=None, **options):
        lightning.Trainer(
            accelerator="cpu", logger=False, enable_checkpointing=False, enable_model_summary=False,
            max_epochs=epochs, accumulate_grad_batches=accumulate, val_check_interval=every,
            callbacks=[SweeperCallback("val_loss")], **options,
        ).fit(Weight(), DataLoader(rows, batch), DataLoader(ROWS, 10))
"""
SOURCES = {"transformers": TRANSFORMERS + COMMON, "lightning": LIGHTNING + COMMON}
# The options of a trial, its steps, and its length after each fit.
CASES = {
    "transformers": [
        ({"batch": 2}, [10, 20], [20]),
        ({"batch": 4, "epochs": 3}, [10, 20, 30], [30]),
        ({"batch": 2, "accumulate": 2}, [10, 20], [20]),
        ({"batch": 4, "dataloader_drop_last": True}, [10, 20], [20]),
        ({"batch": 4, "every": 2, "max_steps": 4}, [8, 14], [14]),
        ({"batch": 2, "every": 2, "max_steps": 4, "stream": True}, [4, 8], [8]),
        ({"batch": 5, "epochs": 1, "folds": 3}, [10, 20, 30], [10, 20, 30]),
        ({"batch": 2, "epochs": 1, "folds": 3}, [10, 20, 30], [30, 30, 30]),
    ],
    "lightning": [
        ({"batch": 4, "epochs": 3}, [0, 1, 2], [3]),
        ({"batch": 4, "epochs": -1, "max_steps": 4, "accumulate": 2}, [0, 1], [2]),
        ({"batch": 2, "every": 5}, [10, 20], [20]),
        ({"batch": 1, "every": 5, "accumulate": 2}, [5, 10, 15, 20], [20]),
        ({"batch": 4, "every": 1, "max_steps": 4}, [4, 8, 10, 14], [14]),
        ({"batch": 2, "every": 5, "stream": True}, [10, 20], [None]),
        ({"batch": 5, "every": {"seconds": 0}}, [5, 10, 15, 20], [20]),
        ({"batch": 5, "folds": 2}, [0, 1, 2, 3], [2, 4]),
        ({"batch": 5, "every": 2, "folds": 2}, [10, 20, 30, 40], [40, 40]),
    ],
}


@pytest.fixture(params=SOURCES)
def library(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


def stored(folder):
    trials = read_study(folder).study.trials
    return [(sorted(t.intermediate_values), t.user_attrs.get("lengths")) for t in trials]


def test_steps_compare_across_batch_sizes_and_each_trial_has_its_length(project, library):
    fits = [options for options, *_ in CASES[library]]
    settings = {"objective_args": {"fits": fits}, "pruner": "none", "gpus": "none"}
    project.run(SOURCES[library], n_trials=len(fits), **settings)
    assert stored(project.path / "sweeps/demo") == [case[1:] for case in CASES[library]]


def test_a_max_step_in_optimizer_steps_stops_a_budget_before_any_training(project, library):
    settings = {"objective_args": {"fits": [{"batch": 2, "every": 5}]}, "gpus": "none"}
    (trial,) = project.run(SOURCES[library], status=2, budget="2x", max_step=10, **settings)
    assert (trial["outcome"], trial["last_step"]) == ("doubted", None)
    assert "counts samples, and this fit has 20" in project.last.stderr


def test_a_study_in_format_2_keeps_its_optimizer_steps(project, library):
    shutil.copytree(Path(__file__).parents[1] / "study/format-2/study", project.path / "old")
    settings = {"objective_args": {"fits": [{"batch": 1, "accumulate": 5, "every": 1}]}}
    settings |= {"space": {"x": {"low": 0.0, "high": 1.0}}, "dir": "old", "gpus": "none"}
    source = SOURCES[library].replace("val_check_interval=every", "val_check_interval=5")
    config = project.config(source, budget="99x", max_step=4, n_trials=6, min_step=4, **settings)
    project.sweep("start", config, "--allow-changes")
    assert stored(project.path / "old")[-1] == ([1, 2, 3, 4], [4])
