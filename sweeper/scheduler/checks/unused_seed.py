"""Stops a confirmation whose runs are copies, because the training ignores their seeds."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.comparison import are_copies
from sweeper.analysis.confirmation import Run
from sweeper.config.settings import Settings
from sweeper.formatting import show_values

_SECONDS_WORTH_SAVING = 20
"""A cheap objective may well have no randomness. Its confirmation ends as soon as each
candidate has been repeated, with a verdict that says that the seed did nothing."""


def check_seed(
    settings: Settings, searched: StudySnapshot, runs: Mapping[Run, TrialSnapshot], missing: int
) -> Iterator[str]:
    """What to tell the user if the ended `runs` are copies, and the `missing` ones would be too."""
    finalists = {trial.number: trial for trial in searched.trials}
    first: dict[int, TrialSnapshot] = {}
    copies: list[tuple[Run, TrialSnapshot]] = []
    for run, trial in runs.items():
        earlier = first.setdefault(run.candidate, trial)
        if _is_copy(trial, finalists[run.candidate] if earlier is trial else earlier):
            copies.append((run, trial))
        elif earlier is not trial:
            return
    values = {value for _, t in copies for value in (*t.reports.values(), *(t.values or ()))}
    # A command without {seed} is as telling as one more copy.
    if not copies or not are_copies(len(copies) + bool(settings.seed_warnings()), len(values)):
        return
    if missing * statistics.fmean(t.seconds or 0 for _, t in copies) < _SECONDS_WORTH_SAVING:
        return
    fix = "Seed the training with `trial.seed`."
    if settings.seed_warnings():
        fix = "Pass `{seed}` to the script's flag for its seed, in `command`:\n  --seed {seed}"
    elif settings.command:
        fix = "Have the script seed its training with the seed that it is given."
    fix += "\nIf the training has no randomness, it needs no `confirm`."
    shown = "".join(
        f"  trial {run.candidate} on seed {run.seed}: {show_values(trial.values or ())} again\n"
        for run, trial in copies
    )
    yield f"the training ignores its seed, so the confirmation only repeats runs:\n{shown}{fix}"


def _is_copy(one: TrialSnapshot, other: TrialSnapshot) -> bool:
    same_curve = all(other.reports.get(step, value) == value for step, value in one.reports.items())
    return bool(one.values) and one.values == other.values and same_curve
