"""Checks that real sweeps, with real processes and pauses, find what simulated ones do.

python benchmarks/search_real.py --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import optuna
import search_methods
import search_own
import search_tasks

import sweeper


def replay(runs):
    """An objective that reports the runs which the simulated trials of its numbers had."""

    def objective(trial):
        curve, result, max_step = runs[trial.number]
        assert trial.params
        if max_step:
            trial.max_step = max_step
        for step, value in curve:
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return result

    return objective


def real_sweep(task, seed, trainings, runs):
    with tempfile.TemporaryDirectory() as folder:
        return sweeper.Sweeper(
            replay([(run.curve, run.result, run.max_step) for run in runs]),
            space=task.space,
            budget=f"{trainings}x",
            max_step=task.length,
            seed=seed,
            quiet=True,
            n_jobs=1,
            dir=Path(folder) / "study",
        ).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of learning curves")
    parser.add_argument("--sweeps", type=int, default=2, help="for each family")
    parser.add_argument("--trainings", type=int, default=10)
    arguments = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for family in search_tasks.FAMILIES:
        tasks = search_tasks.load(arguments.data, family)
        for seed in range(arguments.sweeps):
            task = tasks[seed % len(tasks)]
            method = search_own.Budgeted(task, seed, arguments.trainings, 1)
            results = search_methods.simulate(method, arguments.trainings, 1)
            study = real_sweep(task, seed, arguments.trainings, method.runs)
            same = sum(
                (real.params, real.last_step) == (simulated.params, simulated.last_step)
                for real, simulated in zip(study.trials, method.get_trials(), strict=False)
            )
            print(
                f"{family} {task.name}: {same} of {len(study.trials)} trials are the same; the best"
                f" is {study.best_value:.5f}, and {min(r[1] for r in results):.5f} when simulated",
                flush=True,
            )


if __name__ == "__main__":
    main()
