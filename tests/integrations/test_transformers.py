import json

import pytest

import sweeper

pytestmark = pytest.mark.slow

# The loss is the trial's number. Trial 0 dies once, after its first checkpoint. Trial 2 is left
# to the Trainer's own pruning, as `hyperparameter_search` has it.
TRAINING = """
    import os
    import torch
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import HPSearchBackend
    from sweeper.integrations.transformers import SweeperCallback

    class Constant(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": 0 * super().forward(x).sum() + labels.mean()}

    def make_trainer(folder, loss):
        rows = [{"x": torch.ones(1), "labels": torch.tensor(float(loss))}] * 8
        arguments = TrainingArguments(
            str(folder), use_cpu=True, report_to="none", max_steps=4, logging_steps=1,
            per_device_train_batch_size=1, eval_strategy="steps", eval_steps=2, save_steps=2,
        )
        return Trainer(
            Constant(1, 1), arguments, train_dataset=rows, eval_dataset=rows,
            callbacks=[SweeperCallback("eval_loss")],
        )

    def objective(trial):
        trainer = make_trainer(trial.dir, trial.number)
        if trial.number == 2:
            trainer.pop_callback(SweeperCallback)
            trainer.hp_search_backend = HPSearchBackend.OPTUNA
            trainer.hp_space = lambda trial: {}
            trainer.compute_objective = lambda metrics: metrics["eval_loss"]
            return trainer.train(trial=trial)
        def die(*_):
            if trainer.state.global_step == 3 and trial.attempt == 1:
                os._exit(1)
        trainer.model.register_forward_hook(die)
        trial.set_user_attr("resumed_from", trial.last_checkpoint and trial.last_checkpoint.name)
        trainer.train(resume_from_checkpoint=trial.last_checkpoint)
        return trainer.evaluate()["eval_loss"]
"""


@pytest.fixture(autouse=True)
def libraries():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")


@pytest.mark.parametrize(("ranks", "n_trials"), [(1, 3), (2, 2)])
def test_the_callback_reports_logs_prunes_and_marks_checkpoints(project, ranks, n_trials):
    pruner = {"name": "threshold", "upper": 0.5}
    first, *others = project.run(
        TRAINING, n_trials=n_trials, retries=1, pruner=pruner, ranks_per_trial=ranks, gpus="none"
    )
    assert (first["outcome"], first["attempts"]) == ("complete", 2)
    assert {trial["outcome"] for trial in others} == {"pruned"}
    resumed, pruned, *_ = sweeper.load_study("sweeps/demo").trials
    assert resumed.user_attrs["resumed_from"] == "checkpoint-2"
    assert (resumed.intermediate_values, pruned.intermediate_values) == (
        {2 * ranks: 0, 4 * ranks: 0},
        {2 * ranks: 1},
    )
    lines = (project.path / "sweeps/demo/trials/0001/metrics.jsonl").read_text().splitlines()
    logged = [row["step"] for row in map(json.loads, lines) if "learning_rate" in row["metrics"]]
    assert logged == [ranks, 2 * ranks]
    assert "seeded with" not in project.last.stderr  # Nothing is confirmed, so any seed will do.


def test_the_callback_does_nothing_outside_a_sweep(project, recwarn):
    namespace = {}
    exec(project.write("train.py", TRAINING).read_text(), namespace)
    assert namespace["make_trainer"](project.path, 1).train().global_step == 4
    assert not [warning for warning in recwarn if "Sweeper" in str(warning.message)]
