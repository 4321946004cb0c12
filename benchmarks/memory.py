"""How many launches a sweep loses to memory, with Sweeper and with plain Optuna.

Larger is better, and the larger half of the space does not fit. The objective raises MemoryError
instead of allocating, so that both sides meet exactly the same limit on any machine.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from dataclasses import dataclass

import optuna

import sweeper

TRIALS = 60


@dataclass(frozen=True)
class Space:
    batch_sizes: list[int] | range
    lengths: range

    def objective(self):
        sizes, lengths = self.batch_sizes, self.lengths
        limit = statistics.median_low(size * length for size in sizes for length in lengths)

        def objective(trial):
            if isinstance(sizes, range):
                size = trial.suggest_int("batch_size", sizes[0], sizes[-1])
            else:
                size = trial.suggest_categorical("batch_size", sizes)
            length = trial.suggest_int("length", lengths[0], lengths[-1], step=lengths.step)
            if size * length > limit:
                raise MemoryError
            return size * length / limit

        return objective


SPACES = {
    "powers of 2 × steps of 128": Space([2, 4, 8, 16, 32, 64], range(128, 1025, 128)),
    "every integer": Space(range(2, 65), range(128, 1025)),
}


def with_optuna(objective, seed):
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(objective, n_trials=TRIALS, catch=MemoryError)
    return study


def with_sweeper(objective, seed, **settings):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return sweeper.Sweeper(
            objective,
            direction="maximize",
            n_trials=TRIALS,
            seed=seed,
            dir=folder,
            gpus="none",
            quiet=True,
            **settings,
        ).run()


def with_learning(objective, seed):
    return with_sweeper(objective, seed, memory_grows_with=["batch_size", "length"])


RUNNERS = {
    "Optuna, `catch=MemoryError`": with_optuna,
    "Sweeper": with_sweeper,
    "Sweeper, `memory_grows_with`": with_learning,
}


def measure(run, space, seeds):
    """The launches lost, and the best value, for each seed."""
    lost, best = [], []
    for seed in range(seeds):
        study = run(space.objective(), seed)
        lost.append(TRIALS - sum(trial.state.name == "COMPLETE" for trial in study.trials))
        best.append(study.best_value)
    return lost, best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print(f"| space | runner | lost of {TRIALS}: median (range) | best value: median |")
    print("| --- | --- | --- | --- |")
    for space_name, space in SPACES.items():
        for name, run in RUNNERS.items():
            lost, best = measure(run, space, seeds)
            spread = f"{statistics.median(lost):g} ({min(lost)} to {max(lost)})"
            print(
                f"| {space_name} | {name} | {spread} | {statistics.median(best):.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
