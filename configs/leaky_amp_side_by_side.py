"""Runs the leaky objective under plain Optuna and under Sweeper, and compares their memory."""

import argparse

import optuna
from leaky_amp import objective

from sweeper import Sweeper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n-trials", type=int, default=8, help="each leaks about 200 MB")
n_trials = parser.parse_args().n_trials
optuna.logging.set_verbosity(optuna.logging.WARNING)

# Sweeper goes first: afterwards this process holds all that plain Optuna has leaked.
swept = Sweeper(objective, n_trials=n_trials, quiet=True).run()
plain = optuna.create_study()
plain.optimize(objective, n_trials=n_trials, gc_after_trial=True, catch=RuntimeError)

print("Memory in use at the start of each trial, in MB")
print(f"{'trial':>5} {'study.optimize':>15} {'Sweeper':>8}")
for pair in zip(plain.trials, swept.trials, strict=True):
    shared, fresh = (trial.user_attrs["megabytes_at_start"] for trial in pair)
    print(f"{pair[0].number:>5} {shared:>15} {fresh:>8}")
