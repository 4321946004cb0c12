"""Ordinary scripts, most of which save less than their whole state.

Each trains for 8 epochs on the parameter `x`, and notes each epoch in the file `steps`.
"""

import os
import sys
import textwrap
from pathlib import Path

BEGINNING = """
import json, os, pathlib, signal, sys, time

x, out = float(sys.argv[1]), pathlib.Path(sys.argv[2])
saved = out / "state.json"

def train(weights):
    time.sleep(0.04)
    with open("steps", "a") as file:
        file.write(f"{x}\\n")
    return 0.7 * weights + x

def save(*state):
    (out / "partial").write_text(json.dumps(state))
    (out / "partial").replace(saved)

def load(*fresh):
    return json.loads(saved.read_text()) if saved.exists() else fresh
"""

# A step is one slice of the time, so that a busy machine does not change their number.
CLOCK = """
    from datetime import datetime

    began, weights = NOW, 9.0
    for epoch in range(1, 9):
        if NOW > began + 0.2 * epoch + 3:
            break
        time.sleep(max(0, began + 0.2 * epoch - NOW))
        weights = train(weights)
        print(f"epoch {epoch} loss {weights}")
"""

COMMANDS = {
    "saves nothing": """
        weights = 9.0
        for epoch in range(1, 9):
            weights = train(weights)
            print(f"epoch {epoch} loss {weights}")
    """,
    "saves all": """
        done, weights = load(0, 9.0)
        for epoch in range(done + 1, 9):
            weights = train(weights)
            save(epoch, weights)
            print(f"epoch {epoch} loss {weights}")
    """,
    "forgets its best": """
        (done,), best = load(0), 99
        for epoch in range(done + 1, 9):
            train(0)
            best = min(best, x + (epoch - 1) / 10)
            save(epoch)
            print(f"epoch {epoch} loss {best}")
    """,
    "forgets its count": """
        (weights,) = load(9.0)
        for epoch in range(1, 9):
            weights = train(weights)
            save(weights)
            print(f"epoch {epoch} loss {weights}")
    """,
    "ends well on SIGTERM": """
        stops, weights = [], 9.0
        signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
        for epoch in range(1, 9):
            if stops or (out / "done").exists():
                break
            weights = train(weights)
            print(f"epoch {epoch} loss {weights}")
        (out / "done").touch()
    """,
    "keeps its best at a fixed path": """
        best = 99
        for epoch in range(1, 9):
            if (loss := x + (epoch - 1) / 10) < best:
                pathlib.Path("best.pt").write_text(repr(best := loss))
            train(0)
            if epoch == 8:
                loss = float(pathlib.Path("best.pt").read_text())
            print(f"epoch {epoch} loss {loss}")
    """,
    "holds a port": """
        import socket

        server, weights = socket.socket(socket.AF_UNIX), 9.0
        server.bind("\\0" + os.getcwd()[-90:])
        for epoch in range(1, 9):
            print(f"epoch {epoch} loss {(weights := train(weights))}")
    """,
    "holds a lock": """
        import fcntl

        lock, weights = open("cache.lock", "w"), 9.0
        fcntl.flock(lock, fcntl.LOCK_EX)
        for epoch in range(1, 9):
            print(f"epoch {epoch} loss {(weights := train(weights))}")
    """,
    "trains against the clock": CLOCK.replace("NOW", "time.monotonic()"),
    "trains against the calendar": CLOCK.replace("NOW", "datetime.now().timestamp()"),
    "has a watchdog": """
        weights, late = 9.0, []
        signal.signal(signal.SIGALRM, lambda *_: late.append(1))
        for epoch in range(1, 9):
            signal.alarm(60)
            print(f"epoch {epoch} loss {(weights := train(weights)) + len(late)}")
    """,
    "resumes from a path of its own": """
        saved = pathlib.Path(f"state-{x}")
        done, weights = load(0, 9.0)
        for epoch in range(done + 1, 9):
            save(epoch, weights := train(weights))
            print(f"epoch {epoch} loss {weights}")
    """,
    "data loader workers": """
        import torch

        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(inputs := torch.randn(64, 4), inputs.sum(1, True))
        loader = torch.utils.data.DataLoader(data, 8, True, num_workers=2, persistent_workers=True)
        model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), x / 30, momentum=0.5)
        for epoch in range(1, 9):
            for inputs, targets in loader:
                optimizer.zero_grad()
                (loss := (model(inputs) - targets).square().mean()).backward()
                optimizer.step()
            train(0)
            print(f"epoch {epoch} loss {loss.item()}")
    """,
    "Stable-Baselines3": """
        from stable_baselines3 import PPO
        from stable_baselines3.common.evaluation import evaluate_policy

        model = PPO("MlpPolicy", "CartPole-v1", x / 100, n_steps=64, n_epochs=2, seed=0)
        for epoch in range(1, 9):
            model.learn(64, reset_num_timesteps=False)
            train(0)
            reward, _ = evaluate_policy(model, model.get_env(), 2, deterministic=False)
            weights = sum(each.sum().item() for each in model.policy.parameters())
            print(f"epoch {epoch} loss {weights - reward}")
    """,
}

OBJECTIVES = {
    "objective that saves all": """
        import optuna, time

        def objective(trial):
            x, last = trial.params["x"], trial.last_checkpoint
            done, weights = eval((last / "state").read_text()) if last else (0, 9.0)
            for epoch in range(done + 1, 9):
                time.sleep(0.04)
                weights = 0.7 * weights + x
                with open("steps", "a") as file:
                    file.write(f"{x}\\n")
                trial.report(weights, epoch)
                if trial.should_prune():
                    with trial.checkpoint() as folder:
                        (folder / "state").write_text(repr((epoch, weights)))
                    raise optuna.TrialPruned
            return weights
    """,
    "objective that returns early": """
        import time

        def objective(trial):
            x, saved = trial.params["x"], trial.dir / "weights"
            weights = float(saved.read_text()) if saved.exists() else 9.0
            for epoch in range(1, 9):
                time.sleep(0.04)
                saved.write_text(repr(weights := 0.7 * weights + x))
                with open("steps", "a") as file:
                    file.write(f"{x}\\n")
                trial.report(weights, epoch)
                if trial.should_prune():
                    break
            return weights
    """,
    "DDP": """
        import optuna, torch, torch.distributed as distributed

        def objective(trial):
            distributed.init_process_group("gloo")
            torch.manual_seed(distributed.get_rank())
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.Adam(model.parameters(), trial.params["x"] / 3)
            for epoch in range(1, 9):
                inputs = torch.randn(32, 4)
                optimizer.zero_grad()
                (loss := (model(inputs) - inputs.sum(1, True)).square().mean()).backward()
                optimizer.step()
                if distributed.get_rank() == 0:
                    with open("steps", "a") as file:
                        file.write(f"{trial.params['x']}\\n")
                trial.report(loss.item(), epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return loss.item()
    """,
}

BUDGET = {"budget": "20x", "max_step": 8}
"""Each trial is paused early on, and all are finished in the end."""


def configure(project, name, /, **settings):
    listed = {"enqueue": [{"x": x} for x in (0.1, 0.2, 0.3)], "n_trials": 3}
    settings = {"space": {"x": {"low": 0.0, "high": 1.0}}, "seed": 0, **listed, **settings}
    if name in OBJECTIVES:
        ranks = {"ranks_per_trial": 2, "gpus": "none"} if name == "DDP" else {}
        return project.config(OBJECTIVES[name], **ranks | settings)
    project.write("script.py", BEGINNING + textwrap.dedent(COMMANDS[name]))
    metric = {"name": "loss", "step": "epoch"}
    command = f"{sys.executable} script.py {{x}} {{trial_dir}}"
    return project.config(command=command, metric=metric, **settings)


def values_of(project, study="sweeps/demo"):
    return {trial["params"]["x"]: trial["values"] for trial in project.trials(study)}


def straight_through(project, name):
    """The values of the script when nothing disturbs it."""
    project.sweep("start", configure(project, name, name="straight", pruner="none"))
    os.remove("steps")
    values = values_of(project, "sweeps/straight")
    assert len(set(map(repr, values.values()))) == 3 and None not in values.values()
    return values


def steps_trained():
    return len(Path("steps").read_text().split()) if Path("steps").exists() else 0
