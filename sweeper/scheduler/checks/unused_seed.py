"""Stops a confirmation whose runs are copies, because the training ignores their seeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from fractions import Fraction

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.standings import ConfirmationPlan, Run
from sweeper.config.settings import Settings
from sweeper.formatting import show_values
from sweeper_workers.protocol.job import HYDRA_APPLICATION

_SECONDS_WORTH_SAVING = 20
"""A cheap objective may well have no randomness. Its confirmation runs to the end, and the verdict
says that every seed gave the same value."""
_TIES_BY_CHANCE = 8
"""A training that follows its seed may repeat this many values exactly, as an accuracy does."""


def check_seed(
    settings: Settings,
    plan: ConfirmationPlan,
    searched: StudySnapshot,
    runs: Mapping[Run, TrialSnapshot],
) -> str | None:
    """What to tell the user if the ended `runs` are copies, and the missing ones would be too."""
    finalists = {trial.number: trial for trial in searched.trials}
    first: dict[int, TrialSnapshot] = {}
    copies: dict[Run, TrialSnapshot] = {}
    for run, trial in runs.items():
        earlier = first.setdefault(run.candidate, trial)
        if _is_copy(trial, finalists[run.candidate] if earlier is trial else earlier):
            copies[run] = trial
        elif earlier is not trial:
            return None
    # One candidate may have no randomness while the others do. That is unlikely without {seed}.
    uncopied = {*plan.candidates} - {run.candidate for run in copies}
    if (uncopied and not settings.seed_warnings()) or _ties([*copies.values()]) <= _TIES_BY_CHANCE:
        return None
    seconds = statistics.fmean(trial.seconds or 0 for trial in copies.values())
    if (plan.most_runs - len(runs)) * seconds < _SECONDS_WORTH_SAVING:
        return None
    fix = "Seed the training with `trial.seed`."
    if settings.seed_warnings():
        fix = "Pass `{seed}` to the script's flag for its seed, in `command`:\n  --seed {seed}"
    elif str(settings.objective).endswith(HYDRA_APPLICATION):
        fix = "Give the trial's seed to the config's key for it, here `seed`:"
        fix += "\n  hydra.sweeper.derived.seed=seed"
    elif settings.command:
        fix = "Have the script seed its training with the seed that it is given."
    fix += "\nIf the training has no randomness, it needs no `confirm`."
    shown = "".join(
        f"  trial {run.candidate} on seed {run.seed}: {show_values(trial.values or ())} again\n"
        for run, trial in copies.items()
    )
    return f"the training ignores its seed, so the confirmation only repeats runs:\n{shown}{fix}"


def _is_copy(one: TrialSnapshot, other: TrialSnapshot) -> bool:
    same_curve = all(other.reports.get(step, value) == value for step, value in one.reports.items())
    return bool(one.values) and one.values == other.values and same_curve


def _ties(copies: Sequence[TrialSnapshot]) -> int:
    """Each different value counts once, since a coarse result may come up on seed after seed.

    A result that is not coarse counts again for each run that repeats it.
    """
    results = [trial.values[0] for trial in copies if trial.values]
    values = {*results, *(value for trial in copies for value in trial.reports.values())}
    return len(values) + sum(not _is_coarse(result) for result in results)


def _is_coarse(value: float) -> bool:
    """Whether it was rounded, or could be a share of few examples, even as a 32-bit float."""
    if float(f"{value:.6g}") == value:
        return True
    return math.isclose(Fraction(value).limit_denominator(1000), value, rel_tol=2e-7)
