"""Compares real sweeps on a budget with Optuna's defaults, on PPO and on the transformers Trainer.

python benchmarks/search_frameworks.py --dir FOLDER

It needs stable-baselines3, transformers, accelerate and scikit-learn. A seed takes about three
minutes on one core. FOLDER keeps the studies and the results, and a second run goes on from them.

Sweeper gets `budget: 10x`. Optuna, with TPE and the median pruner in one process, gets the steps
of ten trainings, or as many as Sweeper trained if that is more. Both train on the same seed, and
both begin with the defaults if the task has any. Only a training that ends within the budget gives
a result. Each answer is judged by its mean over fresh seeds, which are the same for both.
"""

import argparse
import json
import math
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import optuna
import search_trainings
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import sweeper

TRAININGS, FRESH_SEEDS = 10, 3


@dataclass(frozen=True)
class Task:
    name: str
    direction: str
    space: dict
    length: int  # The steps of one training, which is the default one where lengths differ.
    max_step: int | None = None
    defaults: dict | None = None


TASKS = [
    Task(
        "ppo",
        "maximize",
        {
            "lr": FloatDistribution(1e-5, 1e-2, log=True),
            "n_steps": CategoricalDistribution([32, 64, 128, 256]),
            "one_minus_gamma": FloatDistribution(1e-3, 0.2, log=True),
            "gae_lambda": FloatDistribution(0.8, 1.0),
            "ent_coef": FloatDistribution(1e-6, 0.1, log=True),
            "clip_range": FloatDistribution(0.1, 0.4),
        },
        length=search_trainings.TIMESTEPS,
        max_step=search_trainings.TIMESTEPS,
    ),
    Task(
        "vit",
        "minimize",
        {
            "lr": FloatDistribution(1e-5, 1e-1, log=True),
            "batch_size": CategoricalDistribution([16, 32, 64, 128]),
            "epochs": IntDistribution(2, 20),
            "weight_decay": FloatDistribution(1e-4, 0.3, log=True),
        },
        length=10 * search_trainings.IMAGES,
        defaults={"lr": 1e-3, "batch_size": 32, "epochs": 10, "weight_decay": 0.01},
    ),
]


class BudgetSpent(Exception):
    pass


class Ledger:
    """The steps and the gradient steps that each trial has trained."""

    def __init__(self, limit=math.inf):
        self.limit, self.steps, self.updates = limit, Counter(), Counter()

    def add(self, number, steps, updates):
        if self.steps.total() + steps > self.limit:
            raise BudgetSpent
        self.steps[number] += steps
        self.updates[number] += updates


def run_sweeper(task, seed, folder):
    path = folder / f"{task.name}-{seed}.ledger"
    path.write_text("")
    study = sweeper.Sweeper(
        f"{search_trainings.__file__}:objective",
        objective_args={"task": task.name, "ledger": str(path)},
        space=task.space,
        direction=task.direction,
        budget=f"{TRAININGS}x",
        max_step=task.max_step,
        defaults=task.defaults,
        seed=seed,
        dir=folder / f"{task.name}-{seed}",
    ).run(fresh=True)
    ledger = Ledger()
    for line in path.read_text().splitlines():
        ledger.add(*map(int, line.split()))
    return study, ledger


def run_optuna(task, seed, steps):
    sampler = optuna.samplers.TPESampler(seed=seed)
    study, ledger = optuna.create_study(direction=task.direction, sampler=sampler), Ledger(steps)
    if task.defaults:
        study.enqueue_trial(task.defaults)
    train = search_trainings.TRAININGS[task.name]
    while True:
        trial = study.ask(task.space)
        try:
            study.tell(trial, train(trial.params, seed, trial, partial(ledger.add, trial.number)))
        except optuna.TrialPruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        except BudgetSpent:
            return study, ledger


def judge(task, seed, study, ledger):
    train = search_trainings.TRAININGS[task.name]
    seeds = [1000 * (seed + 1) + 100 * index for index in range(FRESH_SEEDS)]
    fresh = [train(study.best_params, other, None, lambda *_: None) for other in seeds]
    return {
        "params": study.best_params,
        "fresh": fresh,
        "figures": {
            "result on fresh seeds": statistics.mean(fresh),
            "result in the sweep": study.best_value,
            "cost in trainings": ledger.steps.total() / task.length,
            "gradient steps": ledger.updates.total(),
            "trials": len(ledger.steps),
            "complete": sum(trial.state.name == "COMPLETE" for trial in study.trials),
            "left before a gradient step": sum(not count for count in ledger.updates.values()),
        },
    }


def compare(task, seed, folder):
    path = folder / f"{task.name}-{seed}.json"
    if not path.exists():
        study, ledger = run_sweeper(task, seed, folder)
        steps = max(TRAININGS * task.length, ledger.steps.total())
        result = {
            "Sweeper": judge(task, seed, study, ledger),
            "Optuna": judge(task, seed, *run_optuna(task, seed, steps)),
        }
        path.write_text(json.dumps(result, indent=1))
    return json.loads(path.read_text())


def mean_and_error(values):
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return f"{statistics.mean(values):.4g} ± {error:.2g}"


def show(task, results):
    print(f"\n{task.name} ({task.direction}): means of {len(results)} seeds, with standard errors")
    print(f"{'':28}{'Sweeper':>22}{'Optuna':>22}{'difference':>22}")
    for name in results[0]["Sweeper"]["figures"]:
        ours, theirs = (
            [result[tuner]["figures"][name] for result in results]
            for tuner in ("Sweeper", "Optuna")
        )
        columns = ours, theirs, [a - b for a, b in zip(ours, theirs, strict=True)]
        cells = "".join(f"{mean_and_error(column):>22}" for column in columns)
        print(f"{name:28}{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, required=True, help="for the studies and results")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    folder = arguments.dir.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    results = {task.name: [] for task in TASKS}
    for seed in range(arguments.seeds):
        for task in TASKS:
            results[task.name].append(compare(task, seed, folder))
            show(task, results[task.name])


if __name__ == "__main__":
    main()
