"""A script that keeps score in globals gives the same results with one line replaced."""

import json

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import argparse, json, shutil
    import mlflow, numpy as np, optuna, pandas as pd, torch

    best_loss = float("inf")
    run_number = 0

    class Net(torch.nn.Linear):
        def loss(self, frame):
            inputs, targets = torch.tensor(frame.to_numpy("float32")).split([2, 1], dim=1)
            return torch.nn.functional.mse_loss(self(inputs), targets)

    def objective(trial):
        global best_loss, train_loss, validation_loss
        torch.manual_seed(run_number)
        model = Net(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), trial.suggest_loguniform("lr", 1e-3, 0.5))
        for _ in range(args.epochs):
            optimizer.zero_grad()
            model.loss(train_frame).backward()
            optimizer.step()
        train_loss, validation_loss = model.loss(train_frame).item(), model.loss(test_frame).item()
        torch.save(model, f"{args.out}/model.pt")
        if validation_loss < best_loss:
            best_loss = validation_loss
            shutil.copy(f"{args.out}/model.pt", f"{args.out}/best.pt")
        return validation_loss

    def mlflow_callback(study, trial):
        global run_number
        with mlflow.start_run(run_name=str(run_number)):
            mlflow.log_params(trial.params)
            mlflow.log_metrics({"train": train_loss, "test": validation_loss, "best": best_loss})
        run_number += 1

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("out")
        parser.add_argument("--epochs", type=int, default=5)
        args = parser.parse_args()
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
        frame["y"] = 2 * frame.a - frame.b
        train_frame, test_frame = frame[:40], frame[40:]
        mlflow.set_tracking_uri(f"sqlite:///{args.out}/mlflow.db")
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=4))
        study.optimize(objective, n_trials=8, callbacks=[mlflow_callback])
        runs = mlflow.search_runs().sort_values("tags.mlflow.runName")
        print(json.dumps({
            "logged": runs.filter(regex="^(params|metrics)").sort_index(axis=1).values.tolist(),
            "weights": torch.load(f"{args.out}/best.pt", weights_only=False).weight.tolist(),
            "best": [study.best_trial.number, best_loss],
        }))
"""
OPTIMIZE = "study.optimize(objective, n_trials=8, callbacks=[mlflow_callback])"
SWEEP = (
    "import sweeper; sweeper.Sweeper(objective, study=study, n_trials=8,"
    " callbacks=[mlflow_callback],"
    " carry_globals=['best_loss', 'train_loss', 'validation_loss', 'run_number']).run()"
)


def test_the_best_model_and_the_logged_values_are_those_of_plain_optuna(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for library in ("mlflow", "pandas"):
        pytest.importorskip(library)
    results = []
    for name, call in (("plain", OPTIMIZE), ("swept", SWEEP)):
        project.write(f"{name}/train.py", SCRIPT.replace(OPTIMIZE, call))
        printed = project.python(f"{name}/train.py", name).stdout
        results.append(json.loads(printed.splitlines()[-1]))
    plain, swept = results
    assert swept == plain
    assert len(plain["logged"]) == 8
    assert plain["best"][0] != 7, "the last trial must not be the best, or overwriting would pass"
